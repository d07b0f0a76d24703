// Runs model.onnx in onnxruntime-web, for runtimes.py: node onnx_web.cjs DIRECTORY HEIGHT WIDTH
const fs = require("node:fs");
const ort = require("onnxruntime-web");

async function main(directory, height, width) {
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(fs.readFileSync(`${directory}/model.onnx`));
  const pixels = new Float32Array(new Uint8Array(fs.readFileSync(`${directory}/images`)).buffer);
  const outputs = await session.run({ images: new ort.Tensor(pixels, [1, 3, +height, +width]) });
  for (const name of ["boxes", "scores"]) fs.writeFileSync(`${directory}/${name}`, outputs[name].data);
  console.log(`onnxruntime-web ${ort.env.versions.web}`);
}

main(...process.argv.slice(2));
