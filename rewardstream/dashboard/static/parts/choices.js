// Reading a list from one entry to the next. A view gives the class `choice` to the link of each entry, marks the
// link of the entry that is shown with `aria-current`, and gives the class `chosen` to what it shows of that entry.

const MOVES = { j: 1, k: -1 };
const LOWEST_START = 0.7; // An entry that starts below this share of the window's height is scrolled to the top.

// Follows the link of the next entry on J, and of the previous entry on K.
export function moveOnKey({ key, target, altKey, ctrlKey, metaKey }) {
  const move = MOVES[key];
  if (!move || altKey || ctrlKey || metaKey || target.matches("input:not([type=checkbox]), select")) return;
  const links = [...document.querySelectorAll(".choice")];
  const next = links[links.findIndex((each) => each.ariaCurrent) + move];
  next?.focus({ preventScroll: true });
  next?.click();
}

// Brings the start of the chosen entry into view, and its link too if the list scrolls by itself.
export function revealChosen() {
  const [link, chosen] = [".choice[aria-current]", ".chosen"].map((selector) => document.querySelector(selector));
  if (!link || !chosen) return;
  const list = link.closest("ol");
  if (link.offsetTop < list.scrollTop || link.offsetTop + link.offsetHeight > list.scrollTop + list.clientHeight)
    list.scrollTop = link.offsetTop - list.clientHeight / 2;
  const { top } = chosen.getBoundingClientRect();
  if (top < document.querySelector("header").offsetHeight || top > LOWEST_START * innerHeight) chosen.scrollIntoView();
}
