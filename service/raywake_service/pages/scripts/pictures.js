// A logged picture with a slider over its steps. It follows the newest, unless the reader has slid back.
// `show` takes {run, pictures}, where `pictures` is an entry of the run's /images.
function pictureFigure() {
  let run, pictures;
  let chosenStep = null;
  let loadedAs = null;
  let isLoading = false;

  const [title, caption, image] = [html("h3"), html("figcaption"), html("img", { alt: "" })];
  const slider = html("input", {
    type: "range", min: 0,
    oninput: () => {
      const at = Number(slider.value);
      chosenStep = at === pictures.steps.length - 1 ? null : pictures.steps[at];
      load();
    },
  });
  const figure = html("figure", { class: "picture" }, title, image, slider, caption);

  // A resume may have deleted the chosen step.
  const wantedStep = () => pictures.steps.findLast((step) => step <= (chosenStep ?? Infinity)) ?? pictures.steps[0];
  const wanted = () => `${wantedStep()} ${pictures.changed}`;

  // One request at a time, so that sliding over many steps fetches few, and the last one wins.
  async function load() {
    if (isLoading || loadedAs === wanted()) return;
    const [step, asked] = [wantedStep(), wanted()];
    isLoading = true;
    try {
      await display(await getPictureUrl(run, pictures.key, step));
      image.alt = `${pictures.name} at step ${step}`;
      loadedAs = asked;
      describe(`Step ${number(step)}`);
    } catch (error) {
      loadedAs = null;
      image.removeAttribute("src");
      image.alt = "";
      describe(`Step ${number(step)} cannot be shown. ${error.message}`);
    }
    isLoading = false;
    if (asked !== wanted()) load();
  }

  async function display(url) {
    const [next, before] = [html("img", { src: url }), image.src];
    await next.decode().catch(() => {
      URL.revokeObjectURL(url);
      throw new Error("Its file is damaged.");
    });
    image.src = url;
    image.classList.toggle("small", next.naturalWidth < image.clientWidth);
    URL.revokeObjectURL(before);
  }

  function describe(text) {
    const leftOut = pictures.left_out > 0 && `Steps left out of this report: ${number(pictures.left_out)}`;
    render(caption, html("p", {}, text), leftOut && faint(leftOut));
  }

  figure.show = (data) => {
    ({ run, pictures } = data);
    render(title, pictures.name);
    image.hidden = slider.hidden = pictures.steps.length === 0;
    if (image.hidden) return describe("It is too large for a report.");
    slider.max = pictures.steps.length - 1;
    slider.value = pictures.steps.indexOf(wantedStep());
    slider.setAttribute("aria-label", `Step of ${pictures.name}`);
    load();
  };
  return figure;
}
