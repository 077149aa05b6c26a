"""The pass that replaces decomposed norms: recognise them, apply the rules, emit the operators."""
