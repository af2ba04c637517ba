// The form that selects and orders samples. Each control has the name of its parameter in the address.
import { changed, go, link } from "../lib/address.js";
import { html } from "../lib/dom.js";
import { batchTitle } from "../lib/format.js";
import { labelled, menu } from "./controls.js";

const ANY = ["", "any"];
const ORDERS = [
  ["", "step"],
  "reward",
  ["tokens", "length"],
  "staleness",
  "source",
  ["stop", "stop reason"],
  ["cause", "failure"],
];

// These parameters come from links, and have no control. Each is shown as a tag that removes it.
const TAGS = {
  batch: batchTitle,
  group: (group) => `group ${group}`,
  prompt: () => "one prompt",
  cause: (cause) => `cause: ${cause}`,
  dropped: (value) => (value === "true" ? "dropped groups" : "groups that were not dropped"),
  shadow_outcome: (outcome) => `${outcome} in the shadow pool`,
  shadow_cause: (cause) => `cause in the shadow pool: ${cause}`,
};

function submit(event) {
  event.preventDefault();
  const values = Object.fromEntries(new FormData(event.currentTarget));
  if (!values.pool) {
    Object.assign(values, { min_shadow: null, max_shadow: null, shadow_outcome: null, shadow_cause: null });
    if (["shadow", "gap"].includes(values.sort)) values.sort = null;
  }
  if (["first", "last", "kind"].some((name) => values[name])) values.batch = null;
  go(changed({ ...values, page: null, open: null }));
}

export function filters(address, choices, pools) {
  const choice = (text, name, list) => labelled(text, menu({ name }, list, address[name]));
  const field = (name, label, placeholder) =>
    html("input", { name, type: "number", step: "any", placeholder, "aria-label": label, value: address[name] ?? "" });
  const range = (text, low, high, heading = html("small", {}, text)) =>
    html(
      "div",
      { key: low, class: "range" },
      heading,
      field(low, `${text}, at least`, "from"),
      field(high, `${text}, at most`, "to"),
    );
  const tags = Object.entries(TAGS).filter(([name]) => address[name]);
  const isFiltered = Object.keys(address).some((name) => !["view", "run", "page", "open"].includes(name));
  const byShadow = address.pool
    ? [
        ["shadow", "shadow reward"],
        ["gap", "gap to the shadow reward"],
      ]
    : [];
  return html(
    "form",
    {
      class: "filters",
      role: "search",
      onsubmit: submit,
      onchange: (event) => event.target.name !== "q" && submit(event),
    },
    html(
      "div",
      { class: "bar search" },
      html("input", {
        name: "q",
        type: "search",
        "aria-label": "Search",
        placeholder: "Search the run's text",
        value: address.q ?? "",
      }),
      menu(
        { name: "within", "aria-label": "Search in" },
        [
          ["", "in all text"],
          ["replies", "in the model's replies"],
          ["context", "outside the replies"],
        ],
        address.within,
      ),
      html("button", {}, "Search"),
      choice("Sort by", "sort", [...ORDERS, ...byShadow, ...choices.numbers]),
      choice("Order", "order", [
        ["", "highest first"],
        ["asc", "lowest first"],
      ]),
    ),
    html(
      "div",
      { class: "bar" },
      choice("Kind", "kind", [ANY, ["train", "training"], ["eval", "evaluation"], ["offline", "offline evaluation"]]),
      range("Step", "first", "last"),
      choices.sources.length > 0 && choice("Source", "source", [ANY, ...choices.sources]),
      range(
        "Value",
        "min",
        "max",
        menu({ name: "value", "aria-label": "Value to limit" }, [["", "Reward"], ...choices.numbers], address.value),
      ),
      range("Tokens", "min_tokens", "max_tokens"),
      choice("Stop reason", "stop", [ANY, ...choices.stops]),
      choice("Outcome", "outcome", [ANY, "scored", "failed", "skipped", "crashed"]),
      choice("Group's rewards", "differ", [ANY, ["true", "differ"], ["false", "are equal"]]),
      pools.length > 0 && choice("Shadow pool", "pool", [["", "none"], ...pools]),
      address.pool && range("Shadow reward", "min_shadow", "max_shadow"),
      tags.map(([name, text]) =>
        html(
          "a",
          {
            key: name,
            class: "chip",
            href: changed({ [name]: null, page: null, open: null }),
            title: "Remove this filter",
          },
          text(address[name]),
          " ✕",
        ),
      ),
      isFiltered && html("a", { href: link("samples") }, "Clear all"),
    ),
  );
}
