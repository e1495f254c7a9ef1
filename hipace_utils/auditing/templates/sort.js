// Sort a table by the heading that is selected. Missing values go last either way.
for (const heading of document.querySelectorAll(".sortable th")) {
  const button = document.createElement("button");
  button.append(...heading.childNodes);
  heading.append(button);
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = heading.closest("table").tBodies[0];
    const keyed = [...body.rows].map((row) => {
      const text = row.cells[heading.cellIndex].textContent;
      return { row, text, missing: ["", "–"].includes(text), value: Number(text.replace("−", "-")) };
    });
    keyed.sort((a, b) => a.missing - b.missing || sign * (a.value - b.value || a.text.localeCompare(b.text)));
    body.append(...keyed.map(({ row }) => row));
  });
}
