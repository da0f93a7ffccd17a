# One node on loopback, with a private PostgreSQL and one model:
#
#   keeld serve --config conf/minimal.yaml
#
# keeld generates the passphrase, and keeps it in .keeld/password.

providers:
  local:
    type: openai-chat-completions  # vLLM, llama.cpp, Ollama, ...
    base_url: http://127.0.0.1:8000/v1
    models:
      my-model: {context_window: 32768}
