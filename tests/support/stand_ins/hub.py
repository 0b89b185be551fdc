"""As much of the Hugging Face Hub as a download needs. It has `org/open` and `org/gated`."""

import asyncio
import hashlib
import json
import os

from aiohttp import web

from tests.support.stand_ins.model_folders import QWEN_SMALL

COMMIT = "c" * 40


class Hub:
    TOKEN = "hf_token_for_tests"
    WEIGHTS = bytes(24 << 20)

    def __init__(self):
        self.calls = 0
        self.downloaded = []
        self.may_finish = asyncio.Event()
        """Cleared, the weights stop half way."""
        self.may_finish.set()
        self.files = {
            "config.json": json.dumps(QWEN_SMALL).encode(),
            "tokenizer.json": b"{}",
            "model.safetensors": self.WEIGHTS,
            "pytorch_model.bin": b"the same weights again",
            "onnx/config.json": b"{ }",
        }

    @classmethod
    async def serve(cls, aiohttp_server, folder):
        hub, app = cls(), web.Application()
        app.router.add_get("/api/models/org/{name}", hub._info)
        app.router.add_get("/org/{name}/resolve/{revision}/{file:.+}", hub._file)
        hub.server = await aiohttp_server(app)
        hub.environ = {
            "PATH": os.environ["PATH"],
            "HF_ENDPOINT": str(hub.server.make_url("")).rstrip("/"),
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_CACHE": str(folder / "hf/hub"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
        }
        return hub

    def _check_exists(self, request):
        self.calls += 1
        if request.match_info["name"] not in ("open", "gated"):
            raise web.HTTPUnauthorized(headers={"X-Error-Message": "Invalid username or password."})

    async def _info(self, request):
        self._check_exists(request)
        siblings = [{"rfilename": name, "size": len(data)} for name, data in self.files.items()]
        return web.json_response({"id": f"org/{request.match_info['name']}", "sha": COMMIT, "siblings": siblings})

    async def _file(self, request):
        self._check_exists(request)
        if request.match_info["name"] == "gated" and request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            raise web.HTTPUnauthorized(headers={"X-Error-Code": "GatedRepo"})
        data = self.files[request.match_info["file"]]
        response = web.StreamResponse(
            headers={"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        )
        response.content_length = len(data)
        await response.prepare(request)
        if request.method == "GET":
            self.downloaded.append(request.match_info["file"])
            await response.write(data[: len(data) // 2])
            if data is self.WEIGHTS:
                await self.may_finish.wait()
            await response.write(data[len(data) // 2 :])
        return response
