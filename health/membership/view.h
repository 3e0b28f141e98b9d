// Who is in the job during one epoch, and what the workers say to agree on the next.
#pragma once

#include <compare>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "health/ids.h"

namespace ringmend {

struct Member {
  Rank rank{};
  Incarnation incarnation{};
  Epoch since{};     // The first epoch that it was in.
  std::string card;  // How to reach it. Only the machines' driver looks inside.

  bool Is(const Member& other) const {
    return rank == other.rank && incarnation == other.incarnation;
  }
};

struct Departure {
  Member member;
  std::string reason;
  bool orderly = false;  // It asked to leave.
};

// The members of an epoch, and the decision that ended the epoch before.
struct View {
  Epoch epoch{};
  std::vector<Member> members;  // In rank order. There may be none.

  Sequence cut{};        // Calls up to here stand.
  absl::Status failure;  // Unless OK, the outcome of the call after the cut.
  std::vector<Departure> departures;
  // Pairs of members, lower rank first, that could not reach each other in the epoch before.
  std::vector<std::pair<Rank, Rank>> strained;

  const Member* Find(Rank rank) const;
  bool Has(const Member& member) const;
  // The longest-standing member, whose state newcomers receive. There must be a member.
  const Member& Donor() const;
  bool AdmitsAnyone() const;

  // Whether the members for which `counts` holds are a quorum: more than half, or exactly half
  // with the lowest rank.
  template <typename Predicate>
  bool IsQuorum(Predicate counts) const {
    size_t count = 0;
    for (const Member& member : members) count += counts(member.rank) ? 1 : 0;
    return 2 * count > members.size() ||
           (count > 0 && 2 * count == members.size() && counts(members.front().rank));
  }
};
using ViewPtr = std::shared_ptr<const View>;

struct Loss {
  Rank rank{};
  std::string reason;
};

// What a member says once it has stopped work in an epoch.
struct Report {
  Sequence settled{};    // Its last call with a known outcome.
  Sequence prepared{};   // That, or the next one.
  absl::Status failure;  // A timeout or mismatch in the call after `settled`.
  // Those who hold all of this member's state as of `prepared`, which is then a sync.
  std::vector<Member> learners;

  std::optional<std::string> leaving;  // Why it wants to be left out.
  std::vector<Loss> lost;              // Its failure detector's verdicts.
  std::vector<Rank> unreachable;       // Peers whose link failed.
};

// Within a round the lower rank wins. Round 0 is "none".
struct Ballot {
  uint64_t round = 0;
  Rank owner{};

  friend bool operator==(const Ballot&, const Ballot&) = default;
  friend std::strong_ordering operator<=>(const Ballot& a, const Ballot& b) {
    return a.round != b.round ? a.round <=> b.round : b.owner <=> a.owner;
  }
};

struct Proposal {
  Ballot ballot;
  ViewPtr view;  // Null for none.
};

// Any message may be lost, late or repeated.
struct Message {
  // Paxos. Its first phase also stops the members and gathers their reports.
  struct Prepare {
    Ballot ballot;
  };
  struct Promise {
    Ballot ballot;
    Report report;
    Proposal accepted;
  };
  struct Accepted {
    Ballot ballot;
  };
  struct Nack {
    Ballot ballot;
  };
  struct Decided {
    ViewPtr view;
    bool confirm = false;  // A leaver waits for Confirmed.
  };
  struct Confirmed {};
  // From one leaver to the others: those who stay have the decision.
  struct Dismissed {};
  // The sender is gone without a decision.
  struct Goodbye {
    Sequence settled{};
    std::string reason;
  };
  // A newcomer asks for the current view.
  struct JoinRequest {
    bool ready = false;  // It is waiting in sync.
  };
  using Body = std::variant<Report, Prepare, Promise, Proposal, Accepted, Nack, Decided, Confirmed,
                            Dismissed, Goodbye, JoinRequest>;

  Member from;
  Member to;
  Epoch epoch{};  // The sender's.
  Body body;
};

// Collects the messages that one worker's machines send.
class Outbox {
 public:
  explicit Outbox(Member self) : self_(std::move(self)) {}

  const Member& self() const { return self_; }
  void Send(const Member& to, Epoch epoch, Message::Body body) {
    messages_.push_back({self_, to, epoch, std::move(body)});
  }
  std::vector<Message> Take() { return std::exchange(messages_, {}); }

 private:
  Member self_;
  std::vector<Message> messages_;
};

}  // namespace ringmend
