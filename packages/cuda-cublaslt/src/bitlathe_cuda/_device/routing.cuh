// A mixture has a pair for each row and each expert that it chose. The pairs' inputs are sorted by
// expert, so that an expert's rows lie together.
#pragma once

struct Choice {
  unsigned expert, place;  // among the sorted rows
  float weight;
};

// As many sorted rows as a block takes. One that is left over has none.
struct Task {
  unsigned expert, first_row, end;
};

struct Expert {
  const char* data;
  const int* perm;
};
