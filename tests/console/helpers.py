"""A console process, a server with one caller of each role, and a visitor with no browser."""

import csv
import io
from html.parser import HTMLParser

import httpx

from semel_server.service.access import token_digest
from tests.support.server import SemelServer

TOKENS = {role: f"semel_secret_of_{role}" for role in ("admin", "support", "write", "read")}
CONFIG = "[namespaces.payments]\n[namespaces.shipping]\n" + "".join(
    f'[callers.{role}-team]\ntoken_sha256 = "{token_digest(token)}"\nrole = "{role}"\n'
    f'namespaces = "{"payments" if role == "support" else "*"}"\n'
    for role, token in TOKENS.items()
)


class ConsoleProcess(SemelServer):
    """`semel console`, in front of the server at `upstream`."""

    def __init__(self, upstream, *flags, env=None):
        super().__init__(flags=["--address", upstream, *flags], env=env)
        self.name = "console"
        self.url = f"http://{self.address}"

    def command(self):
        return [*self.launcher, "console", "--listen", self.address, *self.flags]

    def ready(self):
        with self.log_file.open("rb") as log:
            log.seek(self._log_offset)
            return b'"console_serving"' in log.read()


def filled_in(download, cells, **dialect):
    """The queue's file, with what `cells(row)` gives written into each row."""
    rows = list(csv.DictReader(io.StringIO(download.decode("utf-8-sig"), newline="")))
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(row | cells(row) for row in rows)
    return text.getvalue().encode()


class Page(HTMLParser):
    """A response as a browser would read it: its words, links, forms and tags."""

    def __init__(self, response):
        super().__init__()
        self.response, self.status, self.url = response, response.status_code, response.url
        self.tags, self.links, self.forms, self._words = [], {}, {}, []
        self._fields = self._link = self._textarea = None
        self.feed(response.text)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.tags.append((tag, found))
        if tag == "form":
            self._fields = self.forms[found["action"]] = {}
        elif tag == "a":
            self._link = (found["href"], len(self._words))
        elif tag == "textarea":
            self._textarea = (found["name"], len(self._words))
        elif "checked" in found:
            self._fields.setdefault(found["name"], []).append(found.get("value", "on"))
        elif tag == "input" and found.get("type") not in ("checkbox", "radio"):
            self._fields.setdefault(found["name"], []).append(found.get("value", ""))

    def handle_endtag(self, tag):
        if tag == "a":
            address, start = self._link
            self.links["".join(self._words[start:]).strip()] = address
        elif tag == "textarea":
            name, start = self._textarea
            typed = "".join(self._words[start:]).removeprefix("\n")
            self._fields[name] = typed.replace("\n", "\r\n")
        if tag not in ("a", "bdi", "code", "strong", "time"):
            self._words.append(" ")

    def handle_data(self, data):
        self._words.append(data)

    @property
    def checkboxes(self):
        return [it["value"] for _, it in self.tags if it.get("name") == "target"]


class Visitor:
    """Follows links and sends forms, and keeps every response."""

    def __init__(self, url, **options):
        self.responses = []
        self.http = httpx.Client(
            base_url=url,
            follow_redirects=True,
            trust_env=False,
            timeout=60,
            event_hooks={"response": [self.responses.append]},
            **options,
        )

    def get(self, address, **query):
        return Page(self.http.get(address, params=query or None))

    def follow(self, page, label):
        return self.get(page.links[label])

    def send(self, page, action, sent_with=None, **typed):
        return Page(self.http.post(action, data=page.forms[action] | typed, headers=sent_with))

    def upload(self, data, **typed):
        fields = self.get("/upload").forms["/upload"] | {"reason": "checked"} | typed
        del fields["file"]
        return Page(self.http.post("/upload", data=fields, files={"file": ("held.csv", data)}))

    def sign_in(self, role):
        return self.send(self.get("/sign-in"), "/sign-in", token=TOKENS[role])

    def record(self, key, scope="", **query):
        return self.get("/record", namespace="payments", scope=scope, key=key, **query)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
