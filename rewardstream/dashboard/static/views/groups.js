// The groups of one step or evaluation, and the samples of one group, best first.
import { changed, go, link, pin } from "../lib/address.js";
import { get } from "../lib/api.js";
import { html } from "../lib/dom.js";
import { batchTitle, counted, number } from "../lib/format.js";
import { empty, keysHint, menu, pager, stepButton } from "../parts/controls.js";
import { conversations, messages, sharedPrompt } from "../parts/conversation.js";
import { errors, notes, rowValues, scoreChips } from "../parts/scores.js";

const KINDS = { train: "Training", eval: "Evaluation", offline: "Offline evaluation" };

export async function render(address) {
  const batches = await get("batches");
  const batch = address.batch ?? (batches.findLast(({ kind }) => kind === "train") ?? batches.at(-1))?.name;
  if (!batch) return empty("The run has stored no samples.");
  const listed = await get("groups", { ...address, batch }),
    chosen = address.group ?? listed.groups[0]?.id;
  const group = chosen !== undefined && (await get("group", { batch, group: chosen }));
  pin(address, { batch, group: chosen });
  return [
    controls(address, batches, batch, listed),
    html(
      "div",
      { key: "browser", class: "browser" },
      html(
        "div",
        {},
        html(
          "ol",
          { id: "group-list" },
          listed.groups.map((each) => listItem(each, batch, chosen)),
        ),
        pager(listed.page, listed.page_size, listed.count),
      ),
      group ? groupPanel(group, batch) : empty("No group's rewards differ."),
    ),
  ];
}

function controls(address, batches, batch, listed) {
  const { kind } = batches.find(({ name }) => name === batch) ?? {},
    own = batches.filter((each) => each.kind === kind);
  const at = (name) => name && link("groups", { batch: name, differ: address.differ }),
    place = own.findIndex(({ name }) => name === batch);
  const kinds = Object.entries(KINDS).filter(([name]) => batches.some((each) => each.kind === name));
  const onlyDiffering = ({ target }) => go(link("groups", { batch, differ: target.checked || null }));
  return html(
    "div",
    { key: "controls", class: "bar" },
    menu(
      {
        key: "kind",
        "aria-label": "Kind",
        onchange: ({ target }) => go(at(batches.findLast((each) => each.kind === target.value).name)),
      },
      kinds,
      kind,
    ),
    stepButton("Earlier step", "←", at(own[place - 1]?.name)),
    menu(
      { key: "step", "aria-label": "Step", onchange: ({ target }) => go(at(target.value)) },
      own.map(({ name }) => [name, batchTitle(name)]),
      batch,
    ),
    stepButton("Later step", "→", at(own[place + 1]?.name)),
    html(
      "label",
      { class: "inline" },
      html("input", { type: "checkbox", checked: Boolean(address.differ), onchange: onlyDiffering }),
      " Only groups whose rewards differ",
    ),
    html(
      "a",
      { class: "faint", href: link("samples", { batch, differ: address.differ }) },
      `${address.differ ? `${number(listed.count)} of ` : ""}${counted(listed.of, "group")}`,
    ),
    keysHint("group"),
  );
}

function listItem({ id, question, lowest, highest, differ, errors: count }, batch, chosen) {
  return html(
    "li",
    { key: id },
    html(
      "a",
      { class: "choice", href: changed({ batch, group: id }), "aria-current": id === chosen && "true" },
      html("span", {}, question || id),
      count > 0 && html("b", { class: "warning", title: counted(count, "error") }, "!"),
      html("b", {}, differ ? `${number(lowest)} to ${number(highest)}` : number(lowest)),
    ),
  );
}

function groupPanel({ id, size, mean, differ, samples }, batch) {
  const first = samples.find(({ branches }) => branches.length) ?? samples[0],
    prompt = sharedPrompt(samples);
  const facts = [
    first.data_source,
    first.policy_version !== null && `policy version ${first.policy_version}`,
    first.dropped && "dropped",
    mean !== null && `mean reward ${number(mean)}`,
  ];
  const card = (sample) =>
    html(
      "article",
      { key: sample.id, class: "sample" },
      html(
        "div",
        { class: "facts" },
        html("a", { class: "id", href: link("sample", { batch, id: sample.id }) }, sample.id),
        scoreChips(sample, { mean: differ ? mean : null }),
      ),
      conversations(sample, { skip: prompt.length }),
      errors(sample),
      notes(sample),
    );
  return html(
    "section",
    { key: id, id: "group", class: "chosen" },
    html(
      "article",
      { key: "prompt", class: "prompt" },
      html(
        "div",
        { class: "facts" },
        html("h2", {}, id),
        html("span", { class: "faint spacer" }, facts.filter(Boolean).join(" · ")),
        first.prompt_key && html("a", { href: link("prompt", { key: first.prompt_key }) }, "This prompt over training"),
      ),
      messages(prompt),
      rowValues(first),
    ),
    samples.map(card),
    size > samples.length &&
      html(
        "p",
        { class: "bar" },
        html(
          "a",
          { href: link("samples", { batch, group: id, sort: "reward" }) },
          `All ${number(size)} samples of this group`,
        ),
      ),
  );
}
