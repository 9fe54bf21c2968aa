const [search, statusFilter, shown] = ["search", "status", "shown"].map((id) => document.getElementById(id));
const cards = [...document.querySelectorAll("article")].map((card) => [card, card.textContent.toLowerCase()]);

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const [card, text] of cards) {
    const hasStatus = !statusFilter.value || card.dataset.status === statusFilter.value;
    card.hidden = !hasStatus || !words.every((word) => text.includes(word));
  }
  shown.textContent = `${cards.filter(([card]) => !card.hidden).length} of ${cards.length} shown`;
}

function sort({ target }) {
  const score = ([card]) => (target.value ? Number(card.dataset.logprob ?? 1) : 0);
  document.querySelector("main").append(...cards.toSorted((a, b) => score(a) - score(b)).map(([card]) => card));
}

document.getElementById("order")?.addEventListener("change", sort);
search.addEventListener("input", filter);
statusFilter.addEventListener("change", filter);
filter();
