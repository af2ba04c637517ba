// Building and updating the page. All text reaches it as text nodes, and nothing is ever parsed as HTML.

const present = (children) =>
  [children].flat(Infinity).filter((child) => ![null, undefined, false, ""].includes(child));

// `key` identifies an element among its siblings. Handlers, and a chart's `spec`, become properties.
export function html(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  node.given = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "key" || name === "spec" || name.startsWith("on")) node.given[name] = value;
    else if (![null, undefined, false].includes(value)) node.setAttribute(name, value);
  }
  for (const child of present(children)) node.append(child);
  return Object.assign(node, node.given);
}

// Makes an element's children equal to `children`, and touches only what differs. So an update keeps the focus, the
// selected text, the scroll positions, and what the reader has folded or unfolded.
export function update(parent, children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = Map.groupBy(parent.childNodes, kindOf);
  const kept = wanted.map((node) => old.get(kindOf(node))?.shift());
  for (const node of [...old.values()].flat()) node.remove();
  let next = parent.firstChild;
  wanted.forEach((node, index) => {
    const existing = kept[index];
    if (existing) updateNode(existing, node);
    if (existing && (existing === next || isInUse(existing))) next = existing.nextSibling;
    else parent.insertBefore(existing ?? node, next);
  });
}

const kindOf = (node) => `${node.nodeName} ${node.key ?? ""}`;

// Moving a node would drop its focus and its selection, so its siblings are moved around it.
const isInUse = (node) => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);

function updateNode(node, wanted) {
  if (node instanceof Text) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return;
  }
  const isBeingTyped = node === document.activeElement && node.getAttribute("value") === wanted.getAttribute("value");
  const { value, checked } = wanted;
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    if (name === "open" || node.getAttribute(name) === wanted.getAttribute(name)) continue;
    if (wanted.hasAttribute(name)) node.setAttribute(name, wanted.getAttribute(name));
    else node.removeAttribute(name);
  }
  Object.assign(node, wanted.given);
  if (!wanted.given.spec) update(node, [...wanted.childNodes]);
  if (node.type === "checkbox") node.checked = checked;
  else if (node.matches("select") || (node.matches("input") && !isBeingTyped)) node.value = value;
}
