// Keeps the live page up to date until the run has ended.
const main = document.querySelector("main");
const offline = document.getElementById("offline");

// Change only what differs, so that selected text stays selected.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.nodeType !== Node.ELEMENT_NODE) {
    shown.replaceWith(fresh);
    return;
  }
  for (const { name } of [...shown.attributes]) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const [before, after] = [[...shown.childNodes], [...fresh.childNodes]];
  after.forEach((node, index) => (before[index] ? update(before[index], node) : shown.append(node)));
  before.slice(after.length).forEach(node => node.remove());
}

// A table is made anew if the blocks above it change in number, as they do when the run ends.
function updateKeepingTables(fresh) {
  const tables = () => [...main.querySelectorAll(".scroll")];
  const offsets = tables().map(table => table.scrollLeft);
  const focused = tables().indexOf(document.activeElement);
  update(main, fresh);
  tables().forEach((table, index) => {
    if (index in offsets && table.scrollLeft !== offsets[index]) table.scrollLeft = offsets[index];
    if (index === focused) table.focus({ preventScroll: true });
  });
}

function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${(seconds / 60).toFixed(1)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

function tick() {
  const clock = document.getElementById("clock");
  if (!clock) return;
  const seconds = Math.max(0, Date.now() / 1000 - clock.dataset.since);
  const left = clock.dataset.left - seconds;
  let text = `This step has taken ${duration(seconds)} so far.`;
  if (clock.dataset.left) {
    text += left >= 1 ? ` About ${duration(left)} left in all.` : " It should end soon.";
  }
  clock.textContent = text;
}

const pause = () => new Promise(resolve => setTimeout(resolve, 700));

// At its end, the command waits for each tab that has polled, until that tab says that it leaves.
const newName = () => crypto.getRandomValues(new Uint32Array(2)).join("-");
let tabName = newName();

function addressWith(key) {
  const address = new URL(location);
  address.searchParams.set(key, tabName);
  return address;
}

function leave() {
  // `keepalive` lets the request outlive the tab. It fails if the command has already gone.
  fetch(addressWith("leave"), { cache: "no-store", keepalive: true }).catch(() => {});
}

async function follow() {
  let failures = 0;
  while (main.dataset.stage === "running") {
    if (failures > 1) await pause();
    try {
      // With `wait`, the server delays each answer, so the loop needs no pause of its own.
      const response = await fetch(addressWith("wait"), { cache: "no-store" });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!response.ok) throw new Error(response.statusText);
      // Another program that has taken over the port may answer without a <main>, and at once.
      const fresh = page.querySelector("main");
      if (fresh) updateKeepingTables(fresh);
      else await pause();
      failures = 0;
    } catch {
      failures += 1;
    }
    // One request fails whenever the run hands the page from one process to another.
    offline.hidden = failures < 2;
    tick();
  }
  // Another program may have the port by the time that the tab is closed.
  removeEventListener("pagehide", leave);
  leave();
}

tick();
setInterval(tick, 500);
addEventListener("pagehide", leave);
addEventListener("pageshow", event => {
  if (event.persisted) tabName = newName(); // The Back button has revived a tab that had left.
});
follow();
