export type { Attempt } from "./attempt.js";
export { Client, type ClientOptions } from "./client.js";
export {
  AlreadyFinishedError,
  AuthError,
  ExpiredError,
  InProgressError,
  InvalidArgumentError,
  LeaseLostError,
  MismatchError,
  OutcomeUnknownError,
  ReceiptError,
  ResultOmittedError,
  SemelError,
  StoredError,
  UnavailableError,
  UnknownNamespaceError,
} from "./errors.js";
export { fingerprint } from "./fingerprint.js";
export { downstreamKey, type Key, wireScope } from "./keys.js";
export type * from "./model.js";
export { NOTHING_HAPPENED, type NothingHappened, type OnceOptions } from "./once.js";
export { createReceiptTable } from "./receipts.js";
export type { Serializer } from "./results.js";
export type { TransactionOptions } from "./transaction.js";

/** The release of Semel that this client belongs to. */
export const VERSION: string = "0.3.0";
