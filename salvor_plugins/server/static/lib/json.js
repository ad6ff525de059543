// JSON that keeps long integers exact, in browsers that have JSON.rawJSON.

const LONG_NUMBER = /(?:^|[:,[])\s*-?\d{16}/;

export function parse(text) {
  if (!JSON.rawJSON || !LONG_NUMBER.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source)
      ? JSON.rawJSON(source)
      : value,
  );
}

export const isLongInteger = (value) => JSON.isRawJSON?.(value) ?? false;

export function isObject(value) {
  return value !== null && typeof value === "object" && !Array.isArray(value) && !isLongInteger(value);
}

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
