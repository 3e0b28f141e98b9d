// Computes the view that the coordinator of a view change proposes.
#pragma once

#include <map>
#include <vector>

#include "health/membership/view.h"

namespace ringmend {

// The view that follows `view`, given the reports of a quorum of its members. It keeps only members
// that reported. `lost` explains absences that the reports do not.
View Successor(const View& view, const std::map<Rank, Report>& reports,
               const std::vector<WorkerLoss>& lost);

}  // namespace ringmend
