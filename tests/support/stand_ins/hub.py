"""As much of the Hugging Face Hub as a download needs. It has `org/open*` and `org/gated`."""

import asyncio
import hashlib
import json
import os

from aiohttp import web

from tests.support.stand_ins.models.model_folders import QWEN_SMALL

COMMIT = "c" * 40


class Hub:
    TOKEN = "hf_token_for_tests"
    WEIGHTS = bytes(24 << 20)

    def __init__(self):
        self.calls = 0
        self.lists_hashes = False
        """Mirrors may leave them out."""
        self.commit = COMMIT
        self.earlier = {}
        self.downloaded = []
        self.after_listing = lambda: None
        self.may_finish = asyncio.Event()
        """Cleared, the weights stop half way."""
        self.may_finish.set()
        self.may_answer = asyncio.Event()
        """Cleared, questions about a model hang."""
        self.may_answer.set()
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
        app.router.add_get("/api/models/org/{name}/revision/{revision}", hub._info)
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

    def push(self, commit):
        """Moves main to a commit with other weights."""
        self.earlier[self.commit], self.commit = self.files, commit
        self.files = self.files | {"model.safetensors": commit.encode() + self.WEIGHTS}

    def _resolve(self, request):
        self.calls += 1
        if not request.match_info["name"].startswith(("open", "gated")):
            raise web.HTTPUnauthorized(headers={"X-Error-Message": "Invalid username or password."})
        known, asked = self.earlier | {self.commit: self.files}, request.match_info.get("revision", "main")
        if (commit := self.commit if asked == "main" else asked) not in known:
            raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})
        return commit, known[commit]

    async def _info(self, request):
        await self.may_answer.wait()
        commit, files = self._resolve(request)
        siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
        for each in siblings if self.lists_hashes else ():
            digest = hashlib.sha256(files[each["rfilename"]]).hexdigest()
            each["lfs"] = {"sha256": digest, "size": each["size"], "pointerSize": 134}
        self.after_listing()
        return web.json_response({"id": f"org/{request.match_info['name']}", "sha": commit, "siblings": siblings})

    async def _file(self, request):
        commit, files = self._resolve(request)
        if request.match_info["name"] == "gated" and request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            raise web.HTTPUnauthorized(headers={"X-Error-Code": "GatedRepo"})
        data = files[request.match_info["file"]]
        response = web.StreamResponse(
            headers={"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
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
