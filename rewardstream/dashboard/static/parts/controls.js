// The controls that change the address.
import { changed, go } from "../lib/address.js";
import { html } from "../lib/dom.js";
import { number } from "../lib/format.js";

// `choices` are values, or pairs of a value and its text. A chosen value that is not among them is added.
export function menu(attributes, choices, chosen = "") {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  if (!pairs.some(([value]) => String(value) === chosen)) pairs.push([chosen, chosen]);
  return html(
    "select",
    attributes,
    pairs.map(([value, text]) => html("option", { value, selected: String(value) === chosen }, text)),
  );
}

export const labelled = (text, ...controls) => html("label", { key: text }, html("small", {}, text), controls);

// A button rather than a link, so that it keeps the focus when it reaches the end.
export const stepButton = (label, arrow, address) =>
  html(
    "button",
    {
      key: label,
      type: "button",
      "aria-label": label,
      "aria-disabled": String(!address),
      onclick: () => address && go(address),
    },
    arrow,
  );

export function pager(page, size, count, cleared = {}) {
  const to = (other) => other >= 1 && (other - 1) * size < count && changed({ page: other, ...cleared });
  return (
    count > size &&
    html(
      "nav",
      { class: "pager", "aria-label": "Pages" },
      stepButton("Previous page", "←", to(page - 1)),
      `${number(Math.min(count, (page - 1) * size + 1))} to ${number(Math.min(count, page * size))} of ${number(count)}`,
      stepButton("Next page", "→", to(page + 1)),
    )
  );
}

// The options with which a drag on a chart narrows the steps in the address.
export const zoomable = ({ first, last, smooth }, cleared = {}) => ({
  first,
  last,
  smooth,
  zoom: (from, to) =>
    from !== undefined &&
    go(changed({ first: Math.max(0, Math.floor(from)), last: Math.max(0, Math.ceil(to)), ...cleared })),
});

export function chartControls(address) {
  const onchange = ({ target }) => go(changed({ [target.name]: target.value }));
  const step = (name) => html("input", { name, type: "number", min: 0, value: address[name] ?? "", onchange });
  return html(
    "div",
    { class: "bar" },
    labelled("From step", step("first")),
    labelled("To step", step("last")),
    labelled(
      "Running mean",
      menu(
        { name: "smooth", onchange },
        [
          ["", "off"],
          [5, "5 steps"],
          [20, "20 steps"],
          [100, "100 steps"],
        ],
        address.smooth,
      ),
    ),
    (address.first || address.last) && html("a", { href: changed({ first: null, last: null }) }, "All steps"),
    html("small", { class: "hint" }, "Click a point to read its samples. Drag to zoom."),
  );
}

export const keysHint = (noun) =>
  html("small", { class: "hint keys" }, html("kbd", {}, "J"), ` next ${noun} `, html("kbd", {}, "K"), " previous");

export const empty = (text) => html("p", { class: "empty" }, text);
