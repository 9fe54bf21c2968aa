// A page of cards at a time, so that the sections below them stay within reach.
const PAGE = 24;
const byId = (id) => document.getElementById(id);
const [search, statusFilter, markFilter, order] = ["search", "status", "mark", "order"].map(byId);
const all = [...document.querySelectorAll("article")].map((element) => ({
  element,
  text: element.textContent.toLowerCase(),
  statuses: element.dataset.statuses.split(" "),
  marks: JSON.parse(element.dataset.marks),
}));
let cards = all;

function show(limit) {
  const words = search.value.toLowerCase().split(/\s+/);
  const found = cards.filter(
    ({ text, statuses, marks }) =>
      (!statusFilter.value || statuses.includes(statusFilter.value)) &&
      (!markFilter.value || marks.includes(markFilter.value)) &&
      words.every((word) => text.includes(word)),
  );
  const visible = new Set(found.slice(0, limit));
  for (const card of cards) card.element.hidden = !visible.has(card);
  const more = found.length - visible.size;
  const rest = more && found.length < all.length ? `, and ${more} more match` : "";
  byId("shown").textContent = `${visible.size} of ${all.length} shown${rest}`;
  byId("paging").hidden = !more;
  byId("more").onclick = () => show(limit + 2 * PAGE);
}

function sort() {
  const score = ({ element }) => (order.value ? Number(element.dataset[order.value] ?? 1) : 0);
  cards = all.toSorted((a, b) => score(a) - score(b));
  document.querySelector("main").append(...cards.map(({ element }) => element));
  show(PAGE);
}

order.addEventListener("change", sort);
for (const control of [search, statusFilter, markFilter]) control.addEventListener("input", () => show(PAGE));
byId("all").addEventListener("click", () => show(Infinity));
show(PAGE);
