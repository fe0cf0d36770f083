// Creates a charge for each "key amount" argument, and prints what became of each.
import Stripe from "stripe";

const [address, apiKey, ...charges] = process.argv.slice(2);
const [host, port] = address.split(":");
const options = { host, port, protocol: "http", telemetry: false, maxNetworkRetries: 0 };
const stripe = new Stripe(apiKey, options);
const outcomes = [];
for (const [idempotencyKey, amount] of charges.map((charge) => charge.split(" "))) {
  try {
    outcomes.push((await stripe.charges.create({ amount }, { idempotencyKey })).id);
  } catch (error) {
    outcomes.push([error.type, error.statusCode, error.code]);
  }
}
console.log(JSON.stringify(outcomes));
