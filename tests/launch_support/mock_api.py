"""Enough of the Cloud TPU, Cloud Storage and Secret Manager APIs for the real gcloud."""

import base64
import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit


class MockApi(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.resources, self.created, self.deleted = {}, {}, [], []
        self.quota = True

    def environment(self, directory):
        """Settings under which gcloud talks to this server and to nothing else."""
        host = f"127.0.0.1:{self.server_port}"
        (directory / "token").write_text("test")
        return {
            "CLOUDSDK_CONFIG": str(directory / "gcloud"),
            "CLOUDSDK_AUTH_ACCESS_TOKEN_FILE": str(directory / "token"),
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://{host}/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_SECRETMANAGER": f"http://{host}/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"http://{host}/storage/v1/",
            "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
            "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
            "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
            "CLOUDSDK_STORAGE_PROCESS_COUNT": "1",
            "CLOUDSDK_STORAGE_THREAD_COUNT": "1",
            "GCE_METADATA_ROOT": host,
            "GCE_METADATA_HOST": host,
            "GCE_METADATA_IP": host,
        }


def error(code, status, message):
    return code, {"error": {"code": code, "status": status, "message": message}}


NOT_FOUND = error(404, "NOT_FOUND", "No such thing")


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        service = self.tpu if "/queuedResources" in url.path else self.storage
        code, reply = service(url.path, dict(parse_qsl(url.query)), body)
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass

    def tpu(self, path, query, body):
        api, name = self.server, query.get("queuedResourceId") or path.rpartition("/")[2]
        operation = {"name": "projects/p/locations/z/operations/1", "done": True}
        if self.command == "POST":
            if not api.quota:
                return error(429, "RESOURCE_EXHAUSTED", "Quota limit has been exceeded")
            api.created.append(json.loads(body))
            api.resources[name] = json.loads(body) | {"state": {"state": "ACTIVE"}}
            return 200, operation | {"response": {"name": f"{path[4:]}/{name}"}}
        if name not in api.resources:
            return NOT_FOUND
        if self.command == "DELETE":
            api.deleted.append((name, query.get("force", "").lower()))
            del api.resources[name]
            return 200, operation
        return 200, api.resources[name]

    def storage(self, path, query, body):
        objects = self.server.objects
        if "/operations/" in path:
            name = "projects/p/locations/z/queuedResources/" + next(iter(self.server.resources))
            return 200, {"name": path[4:], "done": True, "response": {"name": name}}
        if path.endswith(":access"):
            return 200, {"name": path[4:-7], "payload": {"data": "c2VjcmV0"}}
        if self.command == "POST":
            boundary = body.partition(b"\n")[0].strip()
            _, header, content, _ = (part.partition(b"\n\n")[2] for part in body.split(boundary))
            name = json.loads(header)["name"]
            objects[name] = content.removesuffix(b"\n")
            return 200, self.metadata(name)
        if path.endswith("/o"):
            prefix = query.get("prefix", "")
            rests = [name[len(prefix) :] for name in list(objects) if name.startswith(prefix)]
            return 200, {
                "items": [self.metadata(prefix + rest) for rest in rests if "/" not in rest],
                "prefixes": list(
                    {prefix + rest.split("/")[0] + "/" for rest in rests if "/" in rest}
                ),
            }
        name = unquote(path.partition("/o/")[2])
        if name not in objects:
            return NOT_FOUND
        return 200, objects[name] if query.get("alt") == "media" else self.metadata(name)

    def metadata(self, name):
        content = self.server.objects[name]
        md5 = base64.b64encode(hashlib.md5(content).digest()).decode()
        link = f"http://{self.headers['Host']}/storage/v1/b/bucket/o/{quote(name, '')}?alt=media"
        size = str(len(content))
        return {"bucket": "bucket", "name": name, "size": size, "md5Hash": md5, "mediaLink": link}
