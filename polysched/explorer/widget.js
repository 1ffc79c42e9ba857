// Shows the model's `_shown`, and sends back what is clicked. Only the views, which Python has escaped, are markup.

const LAYOUT = `
  <div class="bar"><span class="head">history</span>
    <button data-part="undo">undo</button><button data-part="redo">redo</button><span data-part="steps"></span></div>
  <div class="note" data-part="reason"></div>
  <div class="bar"><span class="head">loop</span><span data-part="names"></span></div>
  <div class="bar"><span class="head">moves</span><span data-part="moves"></span></div>
  <div class="bar"><span class="head">step</span>
    <input data-part="typed" aria-label="a step to take" spellcheck="false" autocomplete="off"
      placeholder="type a step, or shift-click a move to edit it"><button data-part="apply">apply</button></div>
  <div data-part="problem" role="alert"></div>
  <div class="panels">
    <section><div class="head">tree</div><div data-part="tree"></div></section>
    <section><div class="head">loops</div><div data-part="loops"></div></section>
    <section><div class="head">plot <span data-part="colors"></span></div><div data-part="plot"></div></section>
    <section><div class="head">CUDA</div><div data-part="cuda"></div></section>
  </div>
  <div class="head">code <button data-part="copy">copy</button></div><pre data-part="code"></pre>`;

const VIEWS = ["problem", "tree", "loops", "plot", "cuda"];

function render({ model, el }) {
  const root = document.createElement("div");
  root.className = "ps explorer tex2jax_ignore mathjax_ignore";
  root.dataset.lmSuppressShortcuts = "true"; // Or JupyterLab takes Enter and Space for itself.
  root.innerHTML = LAYOUT;
  el.append(root);
  const part = (name) => root.querySelector(`[data-part="${name}"]`);
  let shown = {};

  // One request at a time: a double click must not take a step twice.
  function send(action, value) {
    if (root.ariaBusy === "true") return;
    root.ariaBusy = "true";
    model.send({ action, value });
  }

  function offer(name, texts, chosen, click) {
    const focused = [...part(name).children].indexOf(document.activeElement);
    const buttons = texts.map((text, n) => {
      const button = document.createElement("button");
      button.textContent = text;
      if (chosen !== undefined) button.ariaPressed = String(n === chosen);
      button.onclick = (event) => click(text, n, event);
      return button;
    });
    part(name).replaceChildren(...buttons);
    buttons[focused]?.focus({ preventScroll: true });
  }

  function edit(text) {
    part("typed").value = text;
    part("typed").focus();
  }

  function update() {
    const before = shown;
    shown = model.get("_shown");
    // A view that has not changed keeps its folds and its scroll position.
    for (const name of VIEWS) if (shown[name] !== before[name]) part(name).innerHTML = shown[name];
    offer("steps", ["source", ...shown.steps], shown.position, (_, n) => send("go", n));
    offer("names", shown.names, shown.names.indexOf(shown.loop), (name) => send("select", name));
    offer("moves", shown.moves, undefined, (text, _, event) => (event.shiftKey ? edit(text) : send("apply", text)));
    offer("colors", shown.colors, shown.colors.indexOf(shown.color), (color) => send("color", color));
    part("undo").disabled = shown.position === 0;
    part("redo").disabled = shown.position === shown.steps.length;
    part("reason").textContent = shown.reason;
    part("code").textContent = shown.code;
    part("copy").textContent = "copy";
    if (shown.code !== before.code) part("typed").value = "";
    root.ariaBusy = "false";
  }

  part("undo").onclick = () => send("go", shown.position - 1);
  part("redo").onclick = () => send("go", shown.position + 1);
  part("apply").onclick = () => send("apply", part("typed").value);
  part("typed").onkeydown = (event) => {
    if (event.key === "Enter") part("apply").click();
  };
  part("copy").onclick = async () => {
    // A page that is not served securely has no clipboard, but the text is selected for the keyboard.
    getSelection().selectAllChildren(part("code"));
    if (!navigator.clipboard) return;
    await navigator.clipboard.writeText(shown.code);
    part("copy").textContent = "copied";
  };
  // JupyterLab takes a shift-click for the selection of cells.
  part("moves").onmousedown = (event) => event.shiftKey && event.stopPropagation();

  model.on("change:_shown", update);
  update();
  return () => model.off("change:_shown", update);
}

export default { render };
