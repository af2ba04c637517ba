// How the replies to one prompt change over training, in every run that has met the prompt.
import { curves } from "../charts/curves.js";
import { link } from "../lib/address.js";
import { get } from "../lib/api.js";
import { html } from "../lib/dom.js";
import { batchTitle, counted, number } from "../lib/format.js";
import { nameInAddress, runs } from "../lib/runs.js";
import { empty } from "../parts/controls.js";
import { conversations, messages, sharedPrompt } from "../parts/conversation.js";
import { errors, rowValues, scoreChips } from "../parts/scores.js";

const KINDS = { train: "training", eval: "evaluation" };

export async function render({ key }) {
  const all = await Promise.all(runs.map(async (run) => ({ run, ...(await get("prompt", { run: run.name, key })) })));
  const shown = all.filter(({ visits }) => visits.length),
    played = shown.flatMap(({ samples }) => samples).filter(({ branches }) => branches.length);
  if (!played.length) return empty("No stored sample has this prompt.");
  const prompt = sharedPrompt(played);
  const series = (column) =>
    shown.flatMap(({ run, visits }) =>
      Object.entries(KINDS).flatMap(([kind, name]) => {
        const own = visits.filter((visit) => visit.kind === kind),
          x = own.map(({ step }) => step);
        const toGroup = (step) => groupLink(run, own[x.indexOf(step)]);
        return own.length
          ? [
              {
                name: runs.length > 1 ? `${run.name}, ${name}` : name,
                x,
                y: own.map((visit) => visit[column]),
                link: toGroup,
              },
            ]
          : [];
      }),
    );
  return [
    html(
      "article",
      { key, class: "prompt" },
      html("h2", {}, "One prompt over training"),
      messages(prompt),
      rowValues(played[0]),
    ),
    shown.some(({ visits }) => visits.length > 1) &&
      html(
        "section",
        { key: "charts", class: "charts large" },
        curves("Mean reward", series("mean")),
        curves("Mean tokens", series("tokens")),
      ),
    html(
      "div",
      { key: "runs", class: "columns" },
      shown.map((each) => column(each, key, prompt.length)),
    ),
  ];
}

const groupLink = (run, { batch, group }) => link("groups", { run: nameInAddress(run), batch, group });

function column({ run, visits, samples }, key, skip) {
  const name = nameInAddress(run),
    total = visits.reduce((sum, { count }) => sum + count, 0);
  const card = (sample) => {
    const visit = visits.find(({ batch }) => batch === sample.batch);
    return html(
      "article",
      { key: sample.batch, class: "sample" },
      html(
        "div",
        { class: "facts" },
        html("h2", {}, html("a", { href: groupLink(run, visit) }, batchTitle(sample.batch))),
        html(
          "span",
          { class: "faint spacer" },
          visit.count > 1 &&
            (visit.lowest === visit.highest
              ? `one of ${visit.count} with the same reward`
              : `the median of ${visit.count}, from ${number(visit.lowest)} to ${number(visit.highest)}`),
        ),
        html("a", { href: link("sample", { run: name, batch: sample.batch, id: sample.id }) }, sample.id),
      ),
      html("div", { class: "facts scores" }, scoreChips(sample, { run: name })),
      conversations(sample, { skip }),
      errors(sample),
    );
  };
  return html(
    "section",
    { key: run.name },
    html(
      "p",
      { class: "bar" },
      name && html("b", {}, name),
      html(
        "span",
        { class: "faint" },
        samples.length < visits.length
          ? `${samples.length} of the ${number(visits.length)} times that the prompt was answered`
          : `Answered ${counted(visits.length, "time")}`,
      ),
      html("a", { href: link("samples", { run: name, prompt: key, order: "asc" }) }, `All ${counted(total, "sample")}`),
    ),
    samples.map(card),
  );
}
