"""One in-memory bucket behind the Cloud Storage JSON API, on loopback. It cannot copy or rename."""

import base64
import itertools
import json
import os
import threading

import google_crc32c
from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server

URL = "gs://bucket"
_TIME = "2020-01-01T00:00:00.000Z"


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


def _json(value, status=200):
    return Response(json.dumps(value), status, content_type="application/json")


def _error(status, message):
    return _json({"error": {"code": status, "message": message}}, status)


class Bucket:
    def __init__(self):
        self.objects, self.downloaded, self.uploaded, self.refused = {}, [], [], []
        self.accepts = lambda name: True  # Asked before each upload lands, to time a failure.
        self._generations, self._partial = {}, {}
        self._numbers, self._lock = itertools.count(1), threading.Lock()
        self.server = make_server("127.0.0.1", 0, self._serve, True, request_handler=_Quiet)
        self.address = f"127.0.0.1:{self.server.port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def environment(self, home):
        """Built from nothing, so that a client finds no credentials and no other endpoint."""
        url = f"http://{self.address}"
        return {
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
            **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), url),
            **{f"GCE_METADATA_{name}": self.address for name in ("HOST", "ROOT", "IP")},
            **dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), url),  # Catches strays.
            "no_proxy": "127.0.0.1",
            "HOME": str(home),  # With no credentials, Orbax opens no Storage Control channel.
            "NO_GCE_CHECK": "true",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",  # TensorStore's way to skip the search.
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "EPATH_USE_TF": "false",
            "HF_HUB_OFFLINE": "1",
            "JAX_PLATFORMS": "cpu",
        }

    def put(self, name, content):
        self.objects[name], self._generations[name] = content, next(self._numbers)

    def under(self, prefix):
        return {k.removeprefix(prefix): v for k, v in self.objects.items() if k.startswith(prefix)}

    def _resource(self, name):
        content, generation = self.objects[name], str(self._generations[name])
        crc = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        fixed = {"bucket": "bucket", "metageneration": "1", "timeCreated": _TIME, "updated": _TIME}
        return dict(fixed, name=name, size=str(len(content)), generation=generation, crc32c=crc)

    @Request.application
    def _serve(self, request):
        body = request.get_data()
        path = request.path.removeprefix("/download").removeprefix("/upload")
        route, _, name = path.removeprefix("/storage/v1/b/bucket").partition("/o/")
        with self._lock:
            match request.method, route:
                case "GET" | "DELETE", "" if name:
                    return self._unmet(request, name) or self._object(request, name)
                case "GET", "":
                    return _json({"name": "bucket"})
                case "GET", "/o" | "/o/":
                    return self._list(request.args.get("prefix", ""), request.args.get("delimiter"))
                case "POST" | "PUT", "/o":
                    return self._upload(request, body)
        self.refused.append(f"{request.method} {request.path}")  # Copy, rewrite, move, compose.
        return _error(400, "not offered")

    def _unmet(self, request, name):
        generation = str(self._generations[name] if name in self.objects else 0)
        if generation == "0" and request.method in ("GET", "DELETE"):
            return _error(404, "No such object")
        if request.args.get("ifGenerationMatch", generation) != generation:
            return _error(412, "Precondition failed")
        if request.args.get("ifGenerationNotMatch") == generation:
            return Response(status=304)
        return None

    def _object(self, request, name):
        if request.method == "DELETE":
            del self.objects[name]
            return Response(status=204)
        if request.args.get("alt") != "media":
            return _json(self._resource(name))
        self.downloaded.append(name)
        content = self.objects[name]
        response = Response(content, headers={"x-goog-generation": self._generations[name]})
        return response.make_conditional(request, True, len(content))

    def _list(self, prefix, delimiter):
        names = sorted(self.under(prefix))
        nested = {name for name in names if delimiter and delimiter in name}
        directories = sorted({prefix + name.split(delimiter)[0] + delimiter for name in nested})
        items = [self._resource(prefix + name) for name in names if name not in nested]
        return _json({"kind": "storage#objects", "items": items, "prefixes": directories})

    def _upload(self, request, body):
        name = request.args.get("name")
        if number := request.args.get("upload_id"):
            name, received = self._partial[number]
            received += body
            if request.headers["Content-Range"].endswith("/*"):
                return Response(status=308, headers={"Range": f"bytes=0-{len(received) - 1}"})
            body = bytes(received)
        elif request.args["uploadType"] == "resumable":
            number = str(next(self._numbers))
            self._partial[number] = name or json.loads(body)["name"], bytearray()
            return Response(headers={"Location": f"{request.base_url}?upload_id={number}"})
        elif request.args["uploadType"] == "multipart":
            end = b"\r\n" if body.split(b"\n", 1)[0].endswith(b"\r") else b"\n"
            parts = (end + body).split(end + b"--" + request.mimetype_params["boundary"].encode())
            metadata, body = (part.split(end * 2, 1)[1] for part in parts[1:3])
            name = json.loads(metadata)["name"]
        if unmet := self._unmet(request, name):
            return unmet
        if not self.accepts(name):
            return _error(403, "Permission denied")
        self.put(name, body)
        self.uploaded.append(name)
        return _json(self._resource(name))
