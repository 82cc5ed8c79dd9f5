// Answers the oracle's cases for the squared loss, with nothing but Node's standard library.
//
//   ulr-array oracle export DIR --supports sample_weight
//   node examples/oracle.mjs DIR
//   ulr-array oracle check DIR

import { readFileSync, writeFileSync } from "node:fs";

const read = (path) => JSON.parse(readFileSync(path, "utf8"));
const dot = (a, b) => a.reduce((sum, x, i) => sum + x * b[i], 0);
const transpose = (a) => a[0].map((_, j) => a.map((row) => row[j]));
const scaleRows = (a, factors) => a.map((row, i) => row.map((x) => x * factors[i]));

function times(a, b) {
  const columns = transpose(b);
  return a.map((row) => columns.map((column) => dot(row, column)));
}

// Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix.
function solve(matrix, rhs) {
  let rows = matrix.map((row, i) => [...row, ...rhs[i]]);
  for (let i = 0; i < rows.length; i++) {
    const unit = rows[i].map((x) => x / rows[i][i]);
    rows = rows.map((row, r) => (r === i ? unit : row.map((x, j) => x - row[i] * unit[j])));
  }
  return rows.map((row) => row.slice(matrix.length));
}

function reducedObjective({ features, targets, ridge, options }) {
  const weights = options.sample_weight ?? features.map(() => 1);
  const total = weights.reduce((sum, w) => sum + w);
  const shares = weights.map((w) => w / total);
  const [zMean, yMean] = [features, targets].map((a) => times([shares], a)[0]);
  const z = features.map((row) => row.map((x, j) => x - zMean[j]));
  const y = targets.map((row) => row.map((x, j) => x - yMean[j]));

  const weighted = transpose(scaleRows(z, shares));
  const gram = times(weighted, z).map((row, i) => row.map((x, j) => (i === j ? x + ridge : x)));
  const weight = solve(gram, times(weighted, y));
  const errors = times(z, weight).map((row, i) => row.map((x, j) => x - y[i][j]));
  const loss = dot(shares, errors.map((row) => dot(row, row)));
  return {
    value: (loss + ridge * dot(weight.flat(), weight.flat())) / 2,
    grad: times(scaleRows(errors, shares), transpose(weight)),
    weight,
    bias: times([zMean], weight)[0].map((x, j) => yMean[j] - x),
  };
}

const folder = process.argv[2];
for (const name of read(`${folder}/manifest.json`).cases) {
  const answer = reducedObjective(read(`${folder}/cases/${name}.json`));
  writeFileSync(`${folder}/answers/${name}.json`, JSON.stringify(answer));
}
