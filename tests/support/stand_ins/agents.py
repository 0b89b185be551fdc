"""Requests in the shapes that Claude Code 2.1 and Codex 0.177 send, with short texts of our own."""

import json
import secrets

_SHELL = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
_CACHED = {"cache_control": {"type": "ephemeral"}}


def claude_code(model, session, task="List the files.", turns=1, instructions="You work on code."):
    """The body and the headers. The first system block is new with each request."""
    stamp = f"x-anthropic-billing-header: cc_version=2.1; cch={secrets.token_hex(3)};"
    messages = [{"role": "user", "content": [{"type": "text", "text": task}]}, {"role": "system", "content": "Linux."}]
    for turn in range(turns):
        call = {"type": "tool_use", "id": f"call_{turn}", "name": "Bash", "input": {"command": "ls"}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "a.py", "is_error": False}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    body = {
        "model": model,
        "messages": messages,
        "system": [{"type": "text", "text": stamp}, {"type": "text", "text": instructions} | _CACHED],
        "tools": [{"name": "Bash", "description": "Runs a command.", "input_schema": _SHELL}],
        "metadata": {"user_id": json.dumps({"session_id": session})},
        "max_tokens": 32_000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }
    return body, {"anthropic-version": "2023-06-01"} | ({"X-Claude-Code-Session-Id": session} if session else {})


def codex(model, session, task="List the files."):
    def message(role, text):
        return {"type": "message", "id": f"msg_{role}", "role": role, "content": [{"type": "input_text", "text": text}]}

    tool = {"type": "function", "name": "exec", "description": "Runs a command.", "strict": False, "parameters": _SHELL}
    call = {"type": "function_call", "name": "exec", "arguments": '{"command": "ls"}', "call_id": "call_0"}
    result = {"type": "function_call_output", "id": "fco_0", "call_id": "call_0", "output": "a.py"}
    body = {
        "model": model,
        "stream": True,
        "input": [message("developer", "You work on code."), message("user", task), call, result],
        "tools": [tool, {"type": "namespace", "name": "more", "description": "Further tools.", "tools": [tool]}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": session,
        "client_metadata": {"session_id": session},
    }
    return body, {"session-id": session}
