// Serves an MCP tool, and calls it three times with one key through the gateway.
import { once } from "node:events";
import { createServer } from "node:http";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";

const [address, port, key, format] = process.argv.slice(2);
let runs = 0;
const service = createServer(async (request, response) => {
  const server = new McpServer({ name: "shop", version: "1" });
  server.registerTool("pay", {}, () => ({ content: [{ type: "text", text: `run ${++runs}` }] }));
  const transport = new StreamableHTTPServerTransport({ enableJsonResponse: format === "json" });
  await server.connect(transport);
  await transport.handleRequest(request, response);
});
await once(service.listen(Number(port), "127.0.0.1"), "listening");

function fetchWithKey(url, request) {
  const headers = new Headers(request.headers);
  headers.set("X-User", "ann");
  if (request.body?.includes("tools/call")) headers.set("Idempotency-Key", key);
  return fetch(url, { ...request, headers });
}
const client = new Client({ name: "agent", version: "1" });
const url = new URL(`http://${address}/mcp`);
await client.connect(new StreamableHTTPClientTransport(url, { fetch: fetchWithKey }));
const outcomes = [];
for (let tries = 0; tries < 3; tries++) {
  const result = await client.callTool({ name: "pay" }, undefined, { onprogress() {} });
  outcomes.push(result.content[0].text);
}
console.log(JSON.stringify(outcomes));
process.exit();
