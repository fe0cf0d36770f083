import { InvalidArgumentError } from "./errors.js";
import { isPlainObject } from "./json.js";
import { checkText, keyText } from "./keys.js";
import type { Labels } from "./model.js";

const MOST_LABELS = 8;
const VALUE_CHARACTERS = 256;

/** Checks the labels, and copies them as text. An error quotes none, since errors end up in logs. */
export function labelsMessage(labels: Labels): Record<string, string> {
  if (!isPlainObject(labels)) throw new InvalidArgumentError("labels must be a plain object");
  const given = Object.entries(labels).filter(([, value]) => value !== undefined);
  if (given.length > MOST_LABELS) {
    throw new InvalidArgumentError(
      `there may be ${MOST_LABELS} labels at most, not ${given.length}`,
    );
  }
  return Object.fromEntries(given.map(([name, value]) => [checkName(name), checkValue(value)]));
}

function checkName(name: string): string {
  if (!/^[A-Za-z0-9_.-]{1,64}$/.test(name)) {
    throw new InvalidArgumentError(
      'a label\'s name must be 1 to 64 of A-Z, a-z, 0-9, "_", "-" and "."',
    );
  }
  if (name.startsWith("semel.")) {
    throw new InvalidArgumentError(
      'a label\'s name must not start with "semel.", which Semel keeps for its own',
    );
  }
  return name;
}

function checkValue(value: unknown): string {
  const what = "a label's value";
  const text = checkText(what, keyText(what, value), 0, VALUE_CHARACTERS);
  if (/\p{Control}/u.test(text)) {
    throw new InvalidArgumentError(
      `${what} must have no control characters, such as NUL or a line break`,
    );
  }
  return text;
}
