// Serves a mutation whose database is down at first, and sends it three times through the gateway.
import { createHash } from "node:crypto";
import { ApolloClient, HttpLink, InMemoryCache, gql } from "@apollo/client";
import { PersistedQueryLink } from "@apollo/client/link/persisted-queries";
import { ApolloServer } from "@apollo/server";
import * as disabled from "@apollo/server/plugin/disabled";
import { startStandaloneServer } from "@apollo/server/standalone";

const [address, port, key] = process.argv.slice(2);
let runs = 0;
function pay() {
  if (++runs === 1) throw new Error("connect ECONNREFUSED");
  return runs;
}
const server = new ApolloServer({
  typeDefs: "type Query { ok: Int } type Mutation { pay: Int }",
  resolvers: { Mutation: { pay } },
  plugins: [
    disabled.ApolloServerPluginUsageReportingDisabled(),
    disabled.ApolloServerPluginSchemaReportingDisabled(),
    disabled.ApolloServerPluginLandingPageDisabled(),
  ],
});
await startStandaloneServer(server, { listen: { host: "127.0.0.1", port: Number(port) } });

const sha256 = (text) => createHash("sha256").update(text).digest("hex");
const headers = { "Idempotency-Key": key, "X-User": "ann" };
const link = new PersistedQueryLink({ sha256 }).concat(
  new HttpLink({ uri: `http://${address}/`, headers }),
);
const client = new ApolloClient({ link, cache: new InMemoryCache(), devtools: { enabled: false } });
const mutation = gql`mutation { pay }`;
const outcomes = [];
for (let tries = 0; tries < 3; tries++) {
  outcomes.push(await client.mutate({ mutation }).then(({ data }) => data.pay, (e) => e.message));
}
console.log(JSON.stringify({ outcomes, runs }));
process.exit();
