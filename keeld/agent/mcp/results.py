"""A server's result, as the model will see it."""

import base64
import json

from mcp import types

from keeld.agent.mcp.target import Target
from keeld.agent.tools.tool import Output
from keeld.events import Image, Text


def output(result: types.CallToolResult, target: Target) -> Output:
    blocks = [_block(each) for each in result.content]
    # A server is meant to repeat its structured content as text, and most do.
    has_text = any(isinstance(each, types.TextContent) and each.text for each in result.content)
    if result.structured_content is not None and not has_text:
        blocks.append(Text(json.dumps(result.structured_content, ensure_ascii=False)))
    if result.is_error:
        blocks = [Text(target.redact(b.text)) if isinstance(b, Text) else b for b in blocks]
    return Output(blocks, result.is_error)


def _block(block: types.ContentBlock) -> Text | Image:
    match block:
        case types.TextContent():
            return Text(block.text)
        case types.ImageContent():
            try:
                return Image(block.mime_type, base64.b64decode(block.data))
            except ValueError:
                return Text("[An image was left out: it was not in base64.]")
        case types.ResourceLink():
            return Text(f"[Resource {block.uri}: {block.description or block.name}]")
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return Text(f"[Resource {resource.uri}]\n{resource.text}")
        case types.EmbeddedResource():
            return Text(f"[Resource {block.resource.uri} was left out: it is not text.]")
    return Text(f"[Content of type {block.type} was left out.]")
