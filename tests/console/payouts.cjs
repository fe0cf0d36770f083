// Calls each payout once with the Node client, and prints what each call gave.
const [library, address, mode, ...keys] = process.argv.slice(2);
const { Client } = require(library);

async function pay(client, key) {
  const options = { operation: "payout", scope: "node", key, payload: {}, onUnknown: "hold" };
  try {
    return await client.once(options, async () => {
      if (mode === "fail") throw new Error("the bank did not answer");
      return { id: "ran now" };
    });
  } catch (error) {
    return error.constructor.name;
  }
}

(async () => {
  const client = new Client({ address });
  const answers = {};
  for (const key of keys) answers[key] = await pay(client, key);
  await client.close();
  console.log(JSON.stringify(answers));
})();
