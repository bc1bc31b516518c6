nodes:
  user: {file: users.csv, label: taste}   # an age with gaps, and a country
  item: items.csv                         # a genre, and a price with gaps
edges:                                    # Sellers have no table, so each learns a row.
  - {file: buys.csv, source: user, relation: buys, target: item, time: when, weight: amount}
  - {file: follows.csv, source: user, relation: follows, target: user}
  - {file: sells.csv, source: seller, relation: sells, target: item}
