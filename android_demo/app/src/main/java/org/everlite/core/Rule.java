package org.everlite.core;

/** The eviction rule. It depends on the tokens and the settings alone, never on how they were split into steps. */
final class Rule {
  /** Where a chat's turns start. */
  interface Turns {
    boolean startsAt(int[] tokens, int index);
  }

  final int context, keep, drop;
  private final Turns turns; // null outside a chat

  Rule(int context, int keep, int drop, Turns turns) {
    if (keep < 0 || drop < 1 || keep + drop > context) {
      throw new EverliteException("A context of " + context + " cannot keep " + keep + " tokens and drop " + drop + ".");
    }
    this.context = context;
    this.keep = keep;
    this.drop = drop;
    this.turns = turns;
  }

  /** How many tokens are dropped in all, once there is room for the one after the first {@code length}. */
  int droppedToAdmit(int[] tokens, int length, int dropped) {
    if (length - dropped < context) return dropped;
    int survivor = keep + dropped + drop, reach = Math.min(survivor + context / 4 + 1, length);
    for (int index = survivor; turns != null && index < reach; index++) {
      if (turns.startsAt(tokens, index)) return index - keep;
    }
    return survivor - keep;
  }
}
