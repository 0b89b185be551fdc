"""A stand-in for vLLM's server that needs no GPU or model, and is as strict as vLLM.

Like vLLM, it has an API server and a child process, the core, through which every token passes.

- It binds its port at once, but listens only after loading. Without --host, it binds all interfaces.
- If the core gets SIGSTOP, generation freezes, but /health still answers 200.
- If the core dies, requests fail, /health answers 503, and the server exits with code 0.
- If the API server gets SIGKILL, the core keeps running and holds its memory.
- On SIGTERM the core ends, and requests in flight hang until their callers leave.
- An idle connection is closed after VLLM_HTTP_TIMEOUT_KEEP_ALIVE seconds, by default 5.
- /sleep needs VLLM_SERVER_DEV_MODE=1. It aborts requests, or pauses them with mode=keep. New ones hang until the wake.
- A sleep fails with 500 if a neighbour takes more memory during it than it frees.
- After a wake from level 2 without reload_weights, it returns garbage with status 200.

It imports nothing else of poold, so that it starts fast and shares no mistake with the code that it tests.
"""
