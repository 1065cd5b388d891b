"use strict";
// Filters the mistakes, and plays those that are in view. Text from the dataset is only ever set as textContent.

const TRUE_CLASS_FACET = 0;
const PREDICTED_CLASS_FACET = 1;
const CARDS_PER_PAGE = 12;
const ROWS_PER_PAGE = 30;

const page = JSON.parse(document.getElementById("page-data").textContent);
const cards = [...document.querySelectorAll(".card")];
const rows = [...document.querySelectorAll("#other-mistakes tbody tr")];
const selects = [...document.querySelectorAll("select[data-facet]")];
// From a facet's index to {code, text}. A mistake is shown if it has the code of every entry.
const filters = new Map();
let pageCount = 1;

function formatCount(count) {
  return count.toLocaleString("en");
}

function matchesFilters(element) {
  const codes = element.dataset.codes.split(" ").map(Number);
  return [...filters].every(([facet, filter]) => codes[facet] === filter.code);
}

function isSelected(entries) {
  return entries.every(([facet, code]) => filters.get(facet)?.code === code);
}

// A button's data-filter is a list of [facet, code].
function getEntries(button) {
  return JSON.parse(button.dataset.filter);
}

function toggleFilters(entries, text) {
  const wasSelected = isSelected(entries);
  for (const [facet, code] of entries) {
    if (wasSelected) {
      filters.delete(facet);
    } else {
      filters.set(facet, { code, text: facet <= PREDICTED_CLASS_FACET ? page.classes[code] : text });
    }
  }
  applyFilters();
}

function applyFilters() {
  pageCount = 1;
  showMistakes();
  for (const button of document.querySelectorAll("button[data-filter]")) {
    button.setAttribute("aria-pressed", isSelected(getEntries(button)));
  }
  for (const select of selects) {
    select.value = filters.get(Number(select.dataset.facet))?.code ?? "";
  }
  document.getElementById("filters").replaceChildren(...[...filters].map(createFilterChip));
}

function createFilterChip([facet, filter]) {
  const chip = document.createElement("button");
  chip.textContent = `${page.facetTitles[facet]}: ${filter.text} \u00d7`;
  chip.title = "Remove this filter";
  chip.addEventListener("click", () => toggleFilters([[facet, filter.code]]));
  return chip;
}

function showMistakes() {
  const matchingCards = cards.filter(matchesFilters);
  const matchingRows = rows.filter(matchesFilters);
  const shownCards = matchingCards.slice(0, pageCount * CARDS_PER_PAGE);
  // The mistakes that have no video start on the last page of those that have one.
  const cardPageCount = Math.max(1, Math.ceil(matchingCards.length / CARDS_PER_PAGE));
  const shownRows = matchingRows.slice(0, Math.max(0, pageCount - cardPageCount + 1) * ROWS_PER_PAGE);
  const shown = new Set([...shownCards, ...shownRows]);
  for (const element of [...cards, ...rows]) {
    element.hidden = !shown.has(element);
  }
  const matchCount = matchingCards.length + matchingRows.length;
  document.getElementById("other-mistakes").hidden = shownRows.length === 0;
  document.getElementById("show-more").hidden = shown.size === matchCount;
  document.getElementById("status").textContent = describeMatches(matchCount);
}

function describeMatches(matchCount) {
  const listedCount = cards.length + rows.length;
  if (listedCount === 0) {
    return "The model made no mistakes.";
  }
  const noun = listedCount < page.mistakeCount ? "Listed mistakes" : "Mistakes";
  if (filters.size === 0) {
    return `${noun}: ${formatCount(listedCount)}, the most confident first.`;
  }
  return `${noun} that match: ${formatCount(matchCount)} of ${formatCount(listedCount)}.`;
}

function playVisibleVideos() {
  const prefersReducedMotion = matchMedia("(prefers-reduced-motion: reduce)").matches;
  const observer = new IntersectionObserver((entries) => {
    for (const { target: video, isIntersecting } of entries) {
      if (!isIntersecting) {
        video.pause();
      } else if (prefersReducedMotion) {
        video.preload = "auto";
      } else {
        // A browser may forbid autoplay, and the controls then start the video.
        video.play().catch(() => {});
      }
    }
  });
  for (const video of document.querySelectorAll("video")) {
    observer.observe(video);
    // The controls cover half of a small video, so a playing one has them only under the pointer or with the focus.
    for (const eventType of ["play", "pause", "pointerenter", "pointerleave", "focus", "blur"]) {
      video.addEventListener(eventType, () => {
        video.controls = video.paused || video.matches(":hover, :focus");
      });
    }
  }
}

function drawLargeMatrix(canvas) {
  const { labels, counts, classSizes } = page.matrix;
  const context = canvas.getContext("2d");
  const largestMistakeCount = counts.reduce(
    (largest, rowCounts, row) => Math.max(largest, ...rowCounts.filter((_, column) => column !== row)),
    1,
  );
  counts.forEach((rowCounts, row) => {
    rowCounts.forEach((count, column) => {
      if (count > 0) {
        context.fillStyle = row === column ? "#3d74b8" : "#b3261e";
        context.globalAlpha = 0.12 + 0.88 * count / (row === column ? classSizes[row] : largestMistakeCount);
        context.fillRect(column, row, 1, 1);
      }
    });
  });

  function findCell(event) {
    const bounds = canvas.getBoundingClientRect();
    const toIndex = (fraction) => Math.max(0, Math.min(labels.length - 1, Math.floor(fraction * labels.length)));
    const row = toIndex((event.clientY - bounds.top) / bounds.height);
    const column = toIndex((event.clientX - bounds.left) / bounds.width);
    return { trueLabel: labels[row], predictedLabel: labels[column], count: counts[row][column] };
  }

  canvas.addEventListener("mousemove", (event) => {
    const { trueLabel, predictedLabel, count } = findCell(event);
    const text = `${formatCount(count)} of ${page.classes[trueLabel]}, predicted as ${page.classes[predictedLabel]}`;
    document.getElementById("matrix-cell").textContent = text;
  });
  canvas.addEventListener("click", (event) => {
    const { trueLabel, predictedLabel } = findCell(event);
    if (trueLabel !== predictedLabel) {
      toggleFilters([[TRUE_CLASS_FACET, trueLabel], [PREDICTED_CLASS_FACET, predictedLabel]]);
    }
  });
}

for (const button of document.querySelectorAll("button[data-filter]")) {
  button.addEventListener("click", () => {
    toggleFilters(getEntries(button), button.textContent);
    if (button.closest("#tables")) {
      document.getElementById("mistakes").scrollIntoView();
    }
  });
}
for (const select of selects) {
  select.addEventListener("change", () => {
    const facet = Number(select.dataset.facet);
    filters.delete(facet);
    toggleFilters(select.value === "" ? [] : [[facet, Number(select.value)]]);
  });
}
document.getElementById("show-more").addEventListener("click", () => {
  pageCount += 1;
  showMistakes();
});
if (page.matrix) {
  drawLargeMatrix(document.querySelector("canvas"));
}
applyFilters();
playVisibleVideos();
