// A service that knows nothing of Semel. The provider gets no key, so a second run charges twice.
const fs = require("node:fs");
const http = require("node:http");
const net = require("node:net");

const journal = fs.openSync(process.env.LEDGER_JOURNAL, "a");
const idle = []; // Connections to the provider.

function note(kind, payment, attempt) {
  const now = (Number(process.hrtime.bigint()) / 1e9).toFixed(4);
  fs.writeSync(journal, `${now} ${process.pid} ${kind} ${payment} node ${attempt}\n`);
}

function pay(request, body, response) {
  const payment = `${request.headers["x-account"]}/${JSON.parse(body).order}`;
  const attempt = request.headers["semel-attempt"];
  note(request.headers["semel-previous-unknown"] === "true" ? "reran" : "began", payment, attempt);
  const provider = idle.pop() ?? net.connect(process.env.LEDGER_PROVIDER).unref();
  provider.write(`node ${payment} -\n`);
  provider.once("data", (answer) => {
    idle.push(provider);
    if (answer.toString() === "error") {
      note("failed", payment, attempt);
      response.writeHead(500).end();
      return;
    }
    // The gateway cannot know of the result before the answer has left this process.
    response.writeHead(201).end(answer, () => note("finished", payment, attempt));
  });
}

const server = http.createServer((request, response) => {
  let body = "";
  request.on("data", (chunk) => (body += chunk));
  request.on("end", () => pay(request, body, response));
});
server.listen(Number(process.argv[2]), "127.0.0.1");
process.on("SIGTERM", () => server.close());
