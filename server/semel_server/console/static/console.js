// Conveniences only: every page works without this file.
"use strict";

const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function focusSearchOnSlash() {
  document.addEventListener("keydown", (event) => {
    const typing = event.target.matches("input:not([type=checkbox]), select, textarea");
    const box = one("input[type=search]");
    if (event.key === "/" && box && !typing && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      box.focus();
    }
  });
}

function showLocalTimesOnHover() {
  for (const time of all("time:not([title])")) {
    time.title = `${new Date(time.dateTime).toLocaleString()} in your time zone`;
  }
}

function offerToCopyLink() {
  const button = one("[data-copy]");
  if (!button || !navigator.clipboard) return;
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(location.origin + button.dataset.copy);
    button.textContent = "Copied";
  });
}

function countSelectedKeys() {
  const everything = one("#select-all");
  if (!everything) return;
  const boxes = all("input[name=target]");
  const button = one("#resolve-selected");
  const update = () => {
    const count = boxes.filter((box) => box.checked).length;
    everything.checked = count > 0 && count === boxes.length;
    everything.indeterminate = count > 0 && count < boxes.length;
    button.disabled = count === 0;
    button.textContent = count ? `Resolve ${count} selected` : "Resolve selected";
  };
  everything.hidden = false;
  everything.addEventListener("change", () => {
    for (const box of boxes) box.checked = everything.checked;
  });
  everything.form.addEventListener("change", update);
  window.addEventListener("pageshow", update);
}

// A second press of a correction would be refused as a changed record, though the first worked.
function sendFormsOnce() {
  let sent = false;
  window.addEventListener("pageshow", () => (sent = false));
  document.addEventListener("submit", (event) => {
    if (event.submitter?.value !== "apply") return;
    if (sent) event.preventDefault();
    sent = true;
    event.submitter.textContent = "Sending…";
  });
}

// If this stops early, the page is left with its link to the rest of the search.
async function searchOn() {
  const mostRows = 500;
  const rows = one("#found");
  let next;
  while ((next = one("#ending a[rel=next]")) && rows.children.length < mostRows) {
    next.hidden = true;
    try {
      const response = await fetch(`${next.href}&merging=1`);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!one("#ending", page)) return;
      const found = [...rows.children, ...one("#found", page).children];
      if (found.length > rows.children.length) {
        rows.append(...found.sort((a, b) => b.dataset.since - a.dataset.since));
      }
      one("#gaps").append(...one("#gaps", page).children);
      one("#ending").replaceWith(one("#ending", page));
    } finally {
      next.hidden = false;
    }
  }
}

focusSearchOnSlash();
showLocalTimesOnHover();
offerToCopyLink();
countSelectedKeys();
sendFormsOnce();
searchOn();
