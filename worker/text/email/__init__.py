"""The rule set `email-1`: what this sender wrote in this message.

A model's digest names the set, so once released its output must not change. Where a rule is in
doubt it keeps the text: a footer that stays costs less than a request that is lost.
"""
