// Fields made from a JSON Schema. What has no plain field is typed as JSON; the server checks it all.

import { h, newId } from "./dom.js";
import { words } from "./format.js";
import { asText, isObject, parse } from "./json.js";

const MAX_DEPTH = 4;

/** The schema behind a local `$ref`, an optional type or a lone `allOf`. */
export function plain(schema, root = schema, hops = 8) {
  if (!isObject(schema)) return {};
  const { $ref, anyOf, allOf, ...own } = schema;
  const choices = (anyOf ?? allOf)?.filter((choice) => choice.type !== "null");
  let inner = choices?.length === 1 ? choices[0] : undefined;
  if ($ref?.startsWith("#/")) inner = $ref.slice(2).split("/").reduce((at, key) => at?.[key], root);
  const types = [own.type ?? []].flat();
  const nullable = types.includes("null") || Boolean(anyOf?.some((choice) => choice.type === "null"));
  const real = types.filter((type) => type !== "null");
  const merged = { ...(inner && hops ? plain(inner, root, hops - 1) : {}), ...own, nullable };
  return real.length === 1 ? { ...merged, type: real[0] } : merged;
}

/** The properties of an object's schema, with those that it only requires. */
export function propertiesOf(schema) {
  if (schema.type && schema.type !== "object") return {};
  const required = Object.fromEntries((schema.required ?? []).map((key) => [key, true]));
  return { ...schema.properties, ...required, ...schema.properties }; // The first sets the order.
}

/** Returns {element, read}. `read` gives undefined for a field that was left empty. */
export function schemaField(given, { label, required = true, root = given, depth = 0, omit } = {}) {
  const schema = plain(given, root);
  const title = schema.title ?? label;
  const properties = Object.entries(propertiesOf(schema));
  if (properties.length && depth < MAX_DEPTH) {
    const isRequired = (key) => schema.required?.includes(key) ?? false;
    const fields = properties
      .filter(([key]) => key !== omit)
      .map(([key, inner]) => {
        const options = { label: words(key), required: required && isRequired(key), root, depth: depth + 1 };
        return [key, schemaField(inner, options)];
      });
    const element = h("fieldset", {}, depth > 0 && h("legend", {}, title), fields.map(([, f]) => f.element));
    const read = () => {
      const filled = fields.map(([key, f]) => [key, f.read()]).filter(([, value]) => value !== undefined);
      return filled.length || required ? Object.fromEntries(filled) : undefined;
    };
    return { element, read };
  }
  const { control, read, hint } = controlFor(schema, root, title);
  const help = [schema.description, hint].filter(Boolean).join(" ");
  control.id = newId();
  control.required = required && !schema.nullable && schema.type !== "array";
  if (help) control.setAttribute("aria-describedby", `${control.id}-help`);
  const element = h("div", { class: "field" },
    h("label", { for: control.id }, title, !required && h("span", { class: "muted" }, " optional")),
    control,
    help && h("small", { id: `${control.id}-help` }, help) || null,
  );
  const blank = !required ? undefined : schema.nullable ? null : schema.type === "array" ? [] : undefined;
  return { element, read: () => (control.value === "" ? blank : read()) };
}

function controlFor(schema, root, title) {
  const options = "const" in schema ? [schema.const] : schema.enum;
  if (options) return choice(options, options.map(asText), schema.default);
  if (schema.type === "boolean") return choice([true, false], ["Yes", "No"], schema.default);
  const preset = schema.default == null ? "" : asText(schema.default);
  if (schema.type === "integer" || schema.type === "number") {
    const step = schema.type === "integer" ? 1 : "any";
    const control = h("input", { type: "number", step, min: schema.minimum, max: schema.maximum, value: preset });
    return { control, read: () => (/^-?[1-9]\d*$/.test(control.value) ? parse(control.value) : Number(control.value)) };
  }
  if (schema.type === "string") {
    const control = schema.format === "date"
      ? h("input", { type: "date", value: preset })
      : h("textarea", { rows: 1, maxlength: schema.maxLength }, preset);
    return { control, read: () => control.value };
  }
  const items = plain(schema.items, root);
  if (schema.type === "array" && items.enum) {
    const { control } = choice(items.enum, items.enum.map(asText));
    control.firstChild.remove();
    control.multiple = true;
    control.selectedIndex = -1;
    return { control, read: () => [...control.selectedOptions].map((option) => items.enum[option.value]) };
  }
  if (schema.type === "array" && items.type === "string") {
    const control = h("textarea", { rows: 2 }, (schema.default ?? []).join("\n"));
    return { control, hint: "One on each line.", read: () => control.value.split("\n").filter(Boolean) };
  }
  return jsonControl(title, schema.default == null ? "" : JSON.stringify(schema.default));
}

function choice(values, names, preset) {
  const options = names.map((name, i) => h("option", { value: i, selected: values[i] === preset }, name));
  const control = h("select", {}, h("option", { value: "" }, "Choose…"), options);
  return { control, read: () => values[control.value] };
}

function jsonControl(title, preset) {
  const control = h("textarea", { class: "mono json", rows: 2, spellcheck: "false" }, preset);
  const read = () => {
    try {
      return parse(control.value);
    } catch (error) {
      throw new Error(`${title} is not valid JSON: ${error.message}`);
    }
  };
  return { control, read, hint: "JSON. Text goes in double quotes." };
}
