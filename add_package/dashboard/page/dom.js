"use strict";
// Makes elements and words. Whatever comes from the cluster enters the page as a text node, and
// never as markup.

// Most are Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS = ["#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#d9c81e", "#7b61c9", "#0072b2"];

function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function coloured(made, worker) {
  const colour = worker && (COLOURS[worker.colour] ?? `hsl(${worker.colour * 137.5} 55% 55%)`);
  made.style.setProperty("--colour", colour ?? "var(--quiet)");
  return made;
}

const named = (worker, name) => element("span", "", coloured(element("i", ""), worker), name);
const number = (count) => count.toLocaleString("en");
const plural = (count, noun) => (count === 1 ? noun : `${noun}${noun.endsWith("ch") ? "es" : "s"}`);
const counted = (count, noun) => `${number(count)} ${plural(count, noun)}`;
const rounded = (value, digits = 2) => value.toLocaleString("en", Math.abs(value) >= 10 ** digits
  ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
const quiet = (text) => element("span", "quiet", text);
const ago = (minutes) => (minutes ? `${counted(minutes, "minute")} ago` : "just now");

function size(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e5 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e3).toFixed(0)} kB`;
}

// Changes only the nodes that differ. That is cheaper to paint, and keeps what the user selected.
function patch(parent, children) {
  children.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (fresh.hasChildNodes() && old.cloneNode().isEqualNode(fresh.cloneNode())) {
      patch(old, [...fresh.childNodes]);
    } else old.replaceWith(fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}
