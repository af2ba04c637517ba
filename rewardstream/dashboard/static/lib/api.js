// Asking the dashboard's server.
import { current, queryOf } from "./address.js";
import { sentence } from "./format.js";

const SEARCH_PATIENCE_MS = 120000;
let requests = new AbortController();

export class Unreachable extends Error {}

export async function getText(route, parameters = {}, patience = SEARCH_PATIENCE_MS) {
  const signal = AbortSignal.any([requests.signal, AbortSignal.timeout(patience)]);
  let response, text;
  try {
    response = await fetch(`page/${route}?${queryOf({ run: current().run, ...parameters })}`, { signal });
    text = await response.text();
  } catch {
    throw new Unreachable("The dashboard's server does not answer.");
  }
  if (!response.ok) throw new Error(sentence(text));
  return text;
}

export const get = async (...request) => JSON.parse(await getText(...request));

// Ends the requests that still wait for a server that hangs.
export function abandonRequests() {
  requests.abort();
  requests = new AbortController();
}
