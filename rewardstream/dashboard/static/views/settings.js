// Every setting of each run, and what a resume has changed.
import { get } from "../lib/api.js";
import { html } from "../lib/dom.js";
import { runs } from "../lib/runs.js";
import { differences, settingKeys, settingsTable, settingText, table } from "../parts/comparison.js";

export const followsStatus = true;

export async function render() {
  const shown = await Promise.all(runs.map(async (run) => ({ run, ...(await get("settings", { run: run.name })) })));
  const change = ({ key, step, before, after }) => [key, step, settingText(before), settingText(after)];
  return [
    shown
      .filter((each) => !each.is_whole)
      .map(({ run }) =>
        html(
          "p",
          { class: "bar faint" },
          `${run.name} has no config.resolved.json, so only the settings in its run.json are known.`,
        ),
      ),
    runs.length > 1 && differences(shown),
    shown
      .filter(({ changes }) => changes.length)
      .map(({ run, changes }) =>
        table(
          `changes of ${run.name}`,
          `Changed when ${run.name} was resumed`,
          ["", "after step", "from", "to"],
          changes.map(change),
        ),
      ),
    settingsTable("All settings", shown, settingKeys(shown)),
  ];
}
