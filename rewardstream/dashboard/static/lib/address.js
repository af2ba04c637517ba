// The address after the #, such as #samples?q=exit&first=100. It holds all that decides what is shown.

export function current() {
  const [view, ...query] = location.hash.slice(1).split("?");
  return { ...Object.fromEntries(new URLSearchParams(query.join("?"))), view: view || "overview" };
}

export function queryOf(parameters) {
  return new URLSearchParams(
    Object.entries(parameters).filter(([, value]) => ![null, undefined, ""].includes(value)),
  ).toString();
}

// Returns the address of a view. It stays with the current run, unless the parameters name one.
export function link(view, parameters = {}) {
  const query = queryOf({ run: current().run, ...parameters, view: null });
  return `#${view}${query && "?"}${query}`;
}

// Returns the current address with some parameters changed. Null removes a parameter.
export const changed = (changes) => link(current().view, { ...current(), ...changes });

export function go(address) {
  location.hash = address;
}

// Writes what a view has chosen by default into the address, so that a reload or a copy shows the same.
export function pin(address, choices) {
  if (queryOf(address) === queryOf(current())) history.replaceState(null, "", changed(choices));
}
