// A model of images: the field that takes a file, and made-up files for the proof.

const IMAGE_FIELD = "Image: drop a JPEG, PNG or WebP file here, or choose one";

const imageRow = (dataUrl) => ({ b64: dataUrl.split(",")[1] ?? "" });

// A file is sent as soon as it is given. `typed` keeps it as a data URL.
function imageForm(typed) {
  const control = Object.assign(element("input", "wide"), { type: "file", accept: "image/jpeg,image/png,image/webp" });
  control.ariaLabel = IMAGE_FIELD;
  const node = element("div", "field drop", element("label", "", IMAGE_FIELD, control));
  control.onchange = () => {
    if (!control.files.length) return;
    const reader = new FileReader();
    reader.onloadend = () => {
      typed.set(IMAGE_FIELD, reader.result); // null for what cannot be read, such as a folder
      control.form?.requestSubmit();
    };
    reader.readAsDataURL(control.files[0]);
  };
  node.ondragover = (event) => event.preventDefault();
  node.ondrop = (event) => {
    event.preventDefault();
    control.files = event.dataTransfer.files;
    control.onchange();
  };
  const read = () => {
    if (!typed.get(IMAGE_FIELD)) throw new Error("Drop or choose an image file first.");
    return JSON.stringify(imageRow(typed.get(IMAGE_FIELD)));
  };
  const beside = (drawn) => {
    const picture = Object.assign(element("img"), { src: typed.get(IMAGE_FIELD), alt: "The image that was sent" });
    return [element("div", "pictured", picture, element("div", "", ...drawn))];
  };
  const note = "The server resizes and crops the file itself, as the model was trained.";
  return { note, fields: [{ name: IMAGE_FIELD, node, control }], read, beside };
}

function randomImage() {
  const [width, height] = [0, 0].map(() => 8 + Math.floor(Math.random() * 24));
  const canvas = Object.assign(element("canvas"), { width, height });
  const pixels = new ImageData(width, height);
  pixels.data.set(pixels.data.map((_, index) => (index % 4 === 3 ? 255 : Math.random() * 256)));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return imageRow(canvas.toDataURL("image/png"));
}
