// Uploads files of one size, each created with the same key, and prints what became of each.
import { Upload } from "tus-js-client";

const [address, key, ...names] = process.argv.slice(2);
const upload = (filename) =>
  new Promise((resolve) =>
    new Upload(Buffer.from("12345"), {
      endpoint: `http://${address}/files`,
      metadata: { filename },
      headers: { "X-User": "ann" },
      retryDelays: null,
      onBeforeRequest(request) {
        if (request.getMethod() === "POST") request.setHeader("Idempotency-Key", key);
      },
      onSuccess: () => resolve("uploaded"),
      onError: (error) => resolve(error.originalResponse?.getStatus() ?? error.message),
    }).start(),
  );
const outcomes = [];
for (const name of names) outcomes.push(await upload(name));
console.log(JSON.stringify(outcomes));
