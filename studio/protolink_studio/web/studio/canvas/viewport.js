/** @import { Box, Point } from "../model/types.js" */

const [MIN_ZOOM, MAX_ZOOM] = [0.05, 2.5];
const MARGIN = 64;

/** Which part of the world the frame shows. Fires "change". */
export class Viewport extends EventTarget {
  x = 0;
  y = 0;
  zoom = 1;

  /** @param {HTMLElement} frame @param {HTMLElement} world */
  constructor(frame, world) {
    super();
    this.frame = frame;
    this.world = world;
  }

  /** @param {{clientX: number, clientY: number}} pointer @returns {Point} */
  toWorld({ clientX, clientY }) {
    const { left, top } = this.frame.getBoundingClientRect();
    return { x: (clientX - left - this.x) / this.zoom, y: (clientY - top - this.y) / this.zoom };
  }

  get middle() {
    const { left, top, width, height } = this.frame.getBoundingClientRect();
    return { clientX: left + width / 2, clientY: top + height / 2 };
  }

  /** @param {number} dx @param {number} dy */
  pan(dx, dy) {
    this.#set(this.x + dx, this.y + dy, this.zoom);
  }

  /** Zoom, keeping still what is under the pointer. @param {number} factor @param {{clientX: number, clientY: number}} [pointer] */
  zoomBy(factor, pointer = this.middle) {
    const point = this.toWorld(pointer);
    const zoom = Math.min(MAX_ZOOM, Math.max(MIN_ZOOM, this.zoom * factor));
    this.#set(this.x + point.x * (this.zoom - zoom), this.y + point.y * (this.zoom - zoom), zoom);
  }

  /** @param {Box} box @param {number} [covered] The pixels at the foot of the frame to leave free. */
  fit(box, covered = 0) {
    const [width, height] = [this.frame.clientWidth, this.frame.clientHeight - covered];
    const zoom = Math.max(
      MIN_ZOOM,
      Math.min(1, (width - 1.5 * MARGIN) / box.width, (height - 2 * MARGIN) / box.height),
    );
    this.#set(width / 2 - (box.x + box.width / 2) * zoom, height / 2 - (box.y + box.height / 2) * zoom, zoom);
  }

  /** If all of a box is in sight, keep it so when a panel covers the foot of the frame. @param {Box} box @param {number} covered */
  keepClear(box, covered) {
    const { clientWidth: width, clientHeight: height } = this.frame;
    const [left, top] = [this.x + box.x * this.zoom, this.y + box.y * this.zoom];
    const [right, bottom] = [left + box.width * this.zoom, top + box.height * this.zoom];
    const inSight = left >= 0 && top >= 0 && right <= width && bottom <= height;
    if (inSight && bottom > height - covered) this.fit(box, covered - MARGIN / 2);
  }

  /** Pan just enough to show a box. @param {Box} box */
  reveal(box) {
    /** @param {number} start @param {number} length @param {number} room */
    const shift = (start, length, room) => Math.max(16 - start, Math.min(0, room - 16 - start - length * this.zoom));
    this.pan(
      shift(this.x + box.x * this.zoom, box.width, this.frame.clientWidth),
      shift(this.y + box.y * this.zoom, box.height, this.frame.clientHeight),
    );
  }

  /** @param {number} x @param {number} y @param {number} zoom */
  #set(x, y, zoom) {
    Object.assign(this, { x, y, zoom });
    this.world.style.transform = `translate(${x}px, ${y}px) scale(${zoom})`;
    const dots = 24 * zoom * 2 ** Math.max(0, Math.ceil(-Math.log2(zoom * 1.5)));
    this.frame.style.backgroundSize = `${dots}px ${dots}px`;
    this.frame.style.backgroundPosition = `${x}px ${y}px`;
    this.dispatchEvent(new Event("change"));
  }
}
