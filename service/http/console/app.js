const SHOWN_RESULTS = 50;
const SHOWN_REGIONS = 10;
const find = (selector, within = document) => within.querySelector(selector);
let models = [];
let queue = Promise.resolve();

async function call(path, body) {
  const key = find("#key").value.trim();
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { method: body ? "POST" : "GET", headers, body });
  if (reply.status === 401) {
    find("#access").hidden = false;
    find("#key").focus();
    throw new Error(key ? "That key is wrong." : "This service needs its key.");
  }
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  return reply;
}

async function loadModels() {
  try {
    models = (await (await call("models")).json()).models.filter((model) => model.disc);
    find("#model").replaceChildren(...models.map((model) => new Option(model.name)));
    find("#status").textContent = models.length ? "" : "No inspection model is loaded.";
  } catch (error) {
    find("#status").textContent = error.message;
  }
}

function curl(file, model) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = find("#key").value ? ' -H "Authorization: Bearer $GYROSCAN_API_KEY"' : "";
  const url = new URL(`score?${new URLSearchParams({ model })}`, location).href;
  return `curl${key} --data-binary ${quoted(`@${file.name}`)} ${quoted(url)}`;
}

function showRegions(card, regions) {
  find("table", card).hidden = !regions.length;
  regions.slice(0, SHOWN_REGIONS).forEach(({ box, area, peak, mm }, index) => {
    const row = find("tbody", card).insertRow();
    const size = mm ? `${mm.width.toFixed(2)} × ${mm.height.toFixed(2)} mm` : `${box.width} × ${box.height} px`;
    const surface = mm ? `${mm.area.toFixed(2)} mm²` : `${area} px`;
    for (const text of [`${index + 1} of ${regions.length}`, `${box.x}, ${box.y}`, size, surface, peak.toFixed(1)]) {
      row.insertCell().textContent = text;
    }
  });
}

function addPoint(card, [x, y], kind, radius) {
  const dot = document.createElementNS(find("svg", card).namespaceURI, "circle");
  for (const [name, value] of Object.entries({ cx: x, cy: -y, r: radius, class: kind })) {
    dot.setAttribute(name, value);
  }
  find("svg", card).append(dot);
}

function showVerdict(card, verdict, summary) {
  card.dataset.verdict = find(".verdict", card).textContent = verdict;
  find(".summary", card).textContent = summary;
}

async function inspect(file, model, card) {
  try {
    const reply = await (await call(`score?${new URLSearchParams({ model })}`, file)).json();
    const { name, version } = reply.model;
    const numbers = `Score ${reply.score.toFixed(2)}, threshold ${reply.threshold.toFixed(2)}, p-value ${reply.p_value.toPrecision(2)}`;
    showVerdict(card, reply.verdict, `${reply.reason ?? numbers}. Model ${name}:${version}.`);
    if (reply.reason) return;
    showRegions(card, reply.regions);
    // By version, so that the pictures belong to this verdict.
    const same = new URLSearchParams({ model: `${name}:${version}` });
    for (const format of ["overlay", "heatmap"]) {
      const picture = await (await call(`mask?${same}&format=${format}`, file)).blob();
      find(`.${format}`, card).src = URL.createObjectURL(picture);
    }
    const current = (known) => known.name === name && known.version === version;
    if (!models.some(current)) models = (await (await call("models")).json()).models;
    for (const point of models.find(current)?.disc ?? []) addPoint(card, point, "good", 0.02);
    addPoint(card, (await (await call(`embed?${same}`, file)).json()).disc, "this", 0.05);
    find(".pictures", card).hidden = false;
  } catch (error) {
    showVerdict(card, card.dataset.verdict ?? "not inspected", error.message);
  }
}

function add(files) {
  for (const file of files) {
    const card = find("#result").content.firstElementChild.cloneNode(true);
    const model = find("#model").value;
    find(".name", card).textContent = file.name;
    find("code", card).textContent = curl(file, model);
    // One at a time, since the line may be using the same service.
    queue = queue.then(() => {
      find("#results").prepend(card);
      for (const old of [...find("#results").children].slice(SHOWN_RESULTS)) {
        for (const image of old.querySelectorAll("img")) URL.revokeObjectURL(image.src);
        old.remove();
        find("#status").textContent = `Only the last ${SHOWN_RESULTS} results are shown.`;
      }
      return inspect(file, model, card);
    });
  }
}

find("#files").addEventListener("change", ({ target }) => {
  add([...target.files]);
  target.value = "";
});
find("#access").addEventListener("submit", (event) => {
  event.preventDefault();
  loadModels();
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  add([...event.dataTransfer.files]);
});
loadModels();
