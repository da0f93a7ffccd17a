"""The built-in provider, for trying keeld without a model."""

from collections.abc import Callable

import trio

from keeld.agent.providers.call import Completion, Prompt, UserTurn
from keeld.events import Partial, Text, Usage


class Echo:
    async def complete(self, prompt: Prompt, emit: Callable[[Partial], None]) -> Completion:
        await trio.lowlevel.checkpoint()
        turn = next(each for each in reversed(prompt.messages) if isinstance(each, UserTurn))
        heard = "".join(part.text for part in turn.content if isinstance(part, Text))
        said = f"echo: {heard}"
        emit(Partial("assistant.delta", said))
        return Completion((Text(said),), "stop", Usage(len(heard) // 4 + 1, len(said) // 4 + 1))

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()
