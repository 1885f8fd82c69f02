// What comes from the folder is only ever set as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const rounded = (number, digits = 4) => String(Number(number.toPrecision(digits)));

// In a cookie, which unlike localStorage outlives a change of the server's port.
export function remembered(key) {
  const found = document.cookie.split("; ").find((each) => each.startsWith(`instep_${key}=`));
  return found ? decodeURIComponent(found.split("=")[1]) : "";
}

export function remember(key, value) {
  document.cookie = `instep_${key}=${encodeURIComponent(value)}; path=/; max-age=31536000; samesite=strict`;
}
