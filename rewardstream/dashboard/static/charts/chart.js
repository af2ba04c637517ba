// What all charts share: they are drawn when they come into view, and are read with the pointer or the keyboard.
//
// A chart has `stops`, the places at which its cursor can stand. A subclass provides:
//   prepare()        sets `stops` from `spec`, and returns a text that changes when the chart must be drawn again
//   figure()         Plotly's traces, and the options of `layoutOf`
//   nearest(point)   the stop for a point in pixels
//   caption()        the nodes above the plot, with the values at the stop `at`, which may be null
//   target(point)    the address of the samples at the stop `at`
import { go } from "../lib/address.js";
import { html, update } from "../lib/dom.js";
import { layoutOf, loadPlotly, OPTIONS } from "./plotly.js";

const CLICK_PIXELS = 4;
const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };

export class Chart extends HTMLElement {
  at = null;
  #spec;
  #head;
  #plot;
  #cursor;
  #observers;
  #wanted;
  #drawn;
  #isVisible = false;

  get spec() {
    return this.#spec;
  }

  set spec(spec) {
    this.#spec = spec;
    if (this.isConnected) this.refresh();
  }

  connectedCallback() {
    this.#head = html("figcaption");
    this.#cursor = html("div", { class: "cursor", hidden: true });
    this.#plot = html("div", {
      class: "plot",
      tabindex: 0,
      role: "application",
      "aria-label": `${this.spec.title}. The arrow keys move through the values, and Enter opens their samples.`,
      onpointermove: (event) => this.#plot.layout && this.#moveTo(this.nearest(this.#pointOf(event))),
      onpointerleave: () => document.activeElement !== this.#plot && this.#moveTo(null),
      onblur: (event) => !this.contains(event.relatedTarget) && this.#moveTo(null),
      onkeydown: (event) => this.#onKey(event),
    });
    this.#plot.addEventListener("pointerdown", (event) => this.#onPress(event), { capture: true });
    this.replaceChildren(html("figure", {}, this.#head, html("div", { class: "frame" }, this.#plot, this.#cursor)));
    const onSight = (entries) => {
      this.#isVisible = entries.at(-1).isIntersecting;
      this.#draw();
    };
    this.#observers = [new IntersectionObserver(onSight), new ResizeObserver(() => this.#draw())];
    for (const observer of this.#observers) observer.observe(this.#plot);
    this.#drawn = null;
    this.refresh();
  }

  disconnectedCallback() {
    for (const observer of this.#observers) observer.disconnect();
    if (this.#plot.layout) window.Plotly.purge(this.#plot);
  }

  refresh() {
    this.#wanted = this.prepare();
    this.#moveTo(this.stops.find((stop) => stop.key === this.at?.key) ?? null);
    this.#draw();
  }

  // Returns where a point of the data lies in the plot, in pixels.
  pixelsOf(x, y) {
    const { width, height, margin, xaxis, yaxis } = this.#plot.layout;
    const share = (value, [low, high]) => (value - low) / (high - low);
    return {
      x: margin.l + share(x, xaxis.range) * (width - margin.l - margin.r),
      y: height - margin.b - share(y, yaxis.range) * (height - margin.t - margin.b),
    };
  }

  async #draw() {
    const Plotly = this.#isVisible && (await loadPlotly());
    await new Promise((resolve) => setTimeout(resolve)); // The browser can paint between one chart and the next.
    const { clientWidth: width, clientHeight: height } = this.#plot,
      version = [width, height, this.#wanted].join();
    if (!Plotly || !this.isConnected || !width || version === this.#drawn) return;
    const isNew = !this.#plot.layout,
      { traces, ...options } = this.figure();
    this.#drawn = version;
    await Plotly.react(this.#plot, traces, layoutOf({ width, height, ...options }), OPTIONS);
    if (isNew)
      this.#plot.on?.("plotly_relayout", (change) =>
        this.spec.zoom?.(change["xaxis.range[0]"], change["xaxis.range[1]"]),
      );
    this.#moveTo(this.at);
  }

  #moveTo(stop) {
    this.at = stop ?? null;
    update(this.#head, this.caption());
    this.#head.ariaLive = document.activeElement === this.#plot ? "polite" : "off";
    this.#cursor.hidden = !this.at || !this.#plot.layout;
    if (this.#cursor.hidden) return;
    const { x, y } = this.pixelsOf(this.at.x, this.at.y ?? 0);
    this.#cursor.style.setProperty("--x", `${x}px`);
    this.#cursor.style.setProperty("--y", `${y}px`);
  }

  #pointOf({ clientX, clientY }) {
    const { left, top } = this.#plot.getBoundingClientRect();
    return { x: clientX - left, y: clientY - top };
  }

  #onKey(event) {
    if (event.key === "Enter") this.#open(null);
    if (!(event.key in MOVES) || event.altKey || event.metaKey) return;
    const place = (this.at ? this.stops.indexOf(this.at) : this.stops.length) + MOVES[event.key];
    this.#moveTo(this.stops[Math.max(0, Math.min(this.stops.length - 1, place))]);
    event.preventDefault();
  }

  // While the button is down, Plotly covers the page to follow a drag. So the release is seen only on the document.
  #onPress(press) {
    const onRelease = (release) => {
      if (Math.hypot(release.clientX - press.clientX, release.clientY - press.clientY) > CLICK_PIXELS) return;
      this.#moveTo(this.nearest(this.#pointOf(press)));
      this.#open(this.#pointOf(press));
    };
    if (press.button === 0 && this.#plot.layout) document.addEventListener("pointerup", onRelease, { once: true });
  }

  #open(point) {
    const address = this.at && this.target(point);
    if (address) go(address);
  }
}

export function closest(items, distanceOf) {
  let best,
    least = Infinity;
  for (const item of items) {
    const distance = distanceOf(item);
    if (distance < least) [best, least] = [item, distance];
  }
  return best;
}
