// Downloads weights, with a message that tells how far it is.
const KEEP_FILE_MS = 60000; // for the browser to save it
const downloads = new Map(); // the AbortController of each that is under way, by file

function weightsButtons(run, checkpoint) {
  if (REPORT) return checkpoint.weights.map(weightsName).join(", ");
  return checkpoint.weights.map((weights) =>
    button(weightsName(weights), () => download(run, checkpoint.step, weights), { title: "Download" }));
}

async function download(run, step, weights) {
  const file = `${run.replaceAll("/", "-")}-${step}-${weights}.safetensors`;
  if (downloads.has(file)) return;
  const controller = new AbortController();
  const tell = (text) => say(file, text, { onclose: () => controller.abort(), closeLabel: "Cancel" });
  downloads.set(file, controller);
  tell(`Checking ${file}…`);
  try {
    const route = runRoute(run, `/checkpoints/${step}/weights/${encodeURIComponent(weights)}`);
    const response = await request(route, { signal: controller.signal });
    const blob = await blobOf(response, (progress) => tell(`Downloading ${file}: ${progress}`));
    const href = URL.createObjectURL(blob);
    html("a", { href, download: file }).click();
    setTimeout(() => URL.revokeObjectURL(href), KEEP_FILE_MS);
    sayDone(file, `Downloaded ${file}.`);
  } catch (error) {
    if (controller.signal.aborted) unsay(file);
    else sayFailed(file, `Cannot download ${file}. ${error.message}`);
  } finally {
    downloads.delete(file);
  }
}

async function blobOf(response, onprogress) {
  const megabytes = (bytes) => (bytes / 1e6).toFixed(1);
  const size = response.headers.get("content-length");
  let received = 0;
  const counter = new TransformStream({
    transform(chunk, stream) {
      received += chunk.length;
      onprogress(size ? `${megabytes(received)} of ${megabytes(size)} MB` : `${megabytes(received)} MB`);
      stream.enqueue(chunk);
    },
  });
  return new Response(response.body.pipeThrough(counter)).blob().catch(() => {
    throw new Error("The transfer broke off.");
  });
}
