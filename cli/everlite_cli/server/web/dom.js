// Text only ever enters the page as text nodes, so nothing that a user or a model writes can become markup.
"use strict";

const $ = (id) => document.getElementById(id);

function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

// Leaves alone the children that are the same already, so that a selection in them outlasts a growing answer.
function updateChildren(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    if (!old[index]) parent.append(child);
    else if (!old[index].isEqualNode(child)) old[index].replaceWith(child);
  });
  for (const extra of old.slice(children.length)) extra.remove();
}

// The second click of a double click would meet another button, such as Stop in the place of Send.
function onSingleClick(action) {
  return (event) => {
    if (event.detail < 2) action();
    $("text").focus();
  };
}
