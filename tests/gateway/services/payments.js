// A payment service that knows nothing of Semel. It notes each run in a file before it answers.
const crypto = require("node:crypto");
const fs = require("node:fs");
const http = require("node:http");

const [port, ledger] = process.argv.slice(2);

http
  .createServer((request, response) => {
    const chunks = [];
    request.on("data", (chunk) => chunks.push(chunk));
    request.on("end", () => {
      const order = Buffer.concat(chunks).toString();
      fs.appendFileSync(ledger, `${order}\n`);
      response.writeHead(201, { "X-Charge": crypto.randomUUID() });
      // In two chunks, so that a kill can fall between them.
      response.write(`node ${order} `);
      setTimeout(() => response.end(crypto.randomBytes(64)), Math.random() * 40);
    });
  })
  .listen(Number(port), "127.0.0.1");
