// Extras for the saved page. The report is complete without them.
"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

for (const fix of all(".hw-fix")) {
  const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
  button.onclick = async () => {
    const code = fix.querySelector("pre");
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // There is no clipboard over plain HTTP.
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  fix.append(button);
}

const rows = all("div.hw-row");
const groups = all(".hw-rows details");
const [search, onlyMarked] = all(".hw-filter input");
const moduleOf = (row) => row.title.split("\n")[0];
let openBefore = null;

function filter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const isOn = words.length > 0 || onlyMarked.checked;
  for (const row of rows) {
    const name = moduleOf(row).toLowerCase();
    const isWanted = !onlyMarked.checked || row.classList.contains("hw-marked");
    row.hidden = !(isWanted && words.every((word) => name.includes(word)));
  }
  if (isOn) openBefore ??= groups.map((group) => group.open);
  groups.forEach((group, index) => {
    group.hidden = !group.querySelector("div.hw-row:not([hidden])");
    if (openBefore) group.open = isOn || openBefore[index];
  });
  if (!isOn) openBefore = null;
  const shown = rows.filter((row) => !row.hidden).length;
  document.querySelector("output").value = isOn ? `${shown} of ${rows.length}` : "";
}

function reveal(target) {
  if (!target) return;
  if (target.hidden) {
    search.value = "";
    onlyMarked.checked = false;
    filter();
  }
  for (let node = target; node; node = node.parentElement) {
    if (node.tagName === "DETAILS") node.open = true;
  }
  target.scrollIntoView();
  target.focus({ preventScroll: true });
}

if (search) {
  document.querySelector(".hw-filter").hidden = false;
  search.oninput = onlyMarked.onchange = () => {
    filter();
    const chart = document.querySelector(".hw-chart");
    if (chart.getBoundingClientRect().top < 0) chart.scrollIntoView();
  };
}

for (const plot of all(".hw-plot svg")) {
  const caption = plot.closest(".hw-panel").querySelector("h3");
  const pointed = caption.appendChild(document.createElement("small"));
  const rowAt = ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    const index = Math.floor(((clientX - left) / width) * rows.length);
    return rows[Math.max(0, Math.min(index, rows.length - 1))];
  };
  plot.style.cursor = "pointer";
  plot.onmousemove = (event) => (pointed.textContent = moduleOf(rowAt(event)));
  plot.onmouseleave = () => (pointed.textContent = "");
  plot.onclick = (event) => reveal(rowAt(event));
}

const follow = (hash) => reveal(document.getElementById(hash.slice(1)));
addEventListener("click", ({ target }) => follow(target.closest("a")?.hash ?? ""));
follow(location.hash);
