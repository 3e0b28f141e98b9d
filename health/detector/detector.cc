#include "health/detector/detector.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "health/detector/neighbours.h"

namespace ringmend {
namespace {

constexpr size_t kWitnesses = 3;
// A dying process closes its sockets one by one, so a broken connection is tried again soon.
constexpr absl::Duration kFirstRetry = absl::Milliseconds(1);
constexpr int kMostDoublings = 20;

std::string Show(absl::Duration duration) {
  const absl::Duration unit = absl::Milliseconds(duration < absl::Seconds(1) ? 1 : 100);
  return absl::FormatDuration(absl::Trunc(duration, unit));
}

}  // namespace

void Detector::SetMembers(std::vector<Identity> members, absl::Duration now) {
  Advance(now);
  departures_ += std::ranges::count_if(
      members_, [&](Identity member) { return !std::ranges::binary_search(members, member); });
  members_ = std::move(members);
  written_off_.clear();
  Rewire();
}

void Detector::Watch(Rank peer) {
  if (const Identity* member = Find(peer)) Befriend(*member);
}

void Detector::Suspect(Rank peer) {
  const Identity* member = Find(peer);
  if (Contact* contact = member != nullptr ? Befriend(*member) : nullptr) contact->due = clock_;
}

void Detector::Announce(const Notice& notice) {
  if (news_.Add(notice, self_)) rewire_ = true;
}

Answer Detector::OnProbe(const Probe& probe, absl::Duration now) {
  Advance(now);
  Answer answer{.leaving = Leaving()};
  const Notice* fate = news_.FateOf(probe.from);
  if (fate != nullptr && fate->kind == Notice::Kind::kLost) {
    // What it saw after the job gave up on it is worthless.
    answer.dismissal = fate->body.empty() ? "no reason was given" : fate->body;
    return answer;
  }
  for (const Notice& notice : probe.news) Learn(notice, probe.from);
  // Whoever can accuse this worker has to get its news.
  if (Contact* contact = Befriend(probe.from)) {
    contact->heard = contact->vouched = clock_;
    if (probe.from < self_) Defer(*contact);
  }
  for (const Identity& doubt : probe.doubts) {
    const Contact* contact = Befriend(doubt);
    if (contact != nullptr && contact->round_trip) {
      answer.sightings.push_back({doubt, clock_ - contact->heard});
    }
  }
  return answer;
}

void Detector::OnAnswer(Identity peer, const Answer& answer, absl::Duration now) {
  Advance(now);
  if (!answer.dismissal.empty()) Learn({Notice::Kind::kLost, self_, 0, answer.dismissal}, peer);
  if (answer.leaving && leavers_.insert(peer).second) rewire_ = true;
  Contact* contact = Landed(peer);
  if (contact == nullptr) return;
  contact->answered = contact->heard = contact->vouched = clock_;
  contact->round_trip = clock_ - contact->sent;
  contact->misses = 0;
  contact->last_miss.clear();
  contact->told = std::max(contact->told, contact->telling);
  if (!contact->sent_before_pause) long_pause_.reset();
  for (const Sighting& sighting : answer.sightings) {
    const auto found = contacts_.find(sighting.of);
    if (found == contacts_.end()) continue;
    const absl::Duration when = contact->sent - std::max(sighting.age, absl::ZeroDuration());
    found->second.vouched = std::max(found->second.vouched, when);
  }
}

void Detector::OnMiss(Identity peer, const Miss& miss, absl::Duration now) {
  Advance(now);
  Contact* contact = Landed(peer);
  if (contact == nullptr) return;
  contact->last_miss = miss.what;
  const absl::Duration retry = kFirstRetry * (1 << std::min(contact->misses++, kMostDoublings));
  contact->due = clock_ + std::min(retry, options_.probe_interval);
  if (!miss.conclusive) return;
  // A peer that never answered did not know that it had to tell this worker of its leaving, and
  // that news gets time to come by another way.
  const bool was_told = contact->round_trip.has_value();
  if (!was_told && !Leaving() && clock_ - contact->answered < options_.failure_timeout / 4) return;
  if (long_pause_ && options_.spread_verdicts) {
    Resign(absl::StrCat("it was paused for ", Show(*long_pause_), ", and rank ", ToInt(peer.rank),
                        " has gone since"));
  }
  // A lower rank that others can reach may have voted this worker out, and ended the job.
  for (const auto& [other, way] : contacts_) {
    if (options_.spread_verdicts && other < self_ && other != peer && !Leaving() &&
        clock_ - way.answered > options_.failure_timeout &&
        way.vouched - way.answered > options_.failure_timeout / 2) {
      Resign(absl::StrCat("it is cut off from rank ", ToInt(other.rank), ", and rank ",
                          ToInt(peer.rank), " has gone since"));
    }
  }
  Accuse(peer, miss.what);
}

std::vector<Probe> Detector::Poll(absl::Duration now) {
  Advance(now);
  std::vector<Identity> doubts;
  for (const auto& [peer, contact] : contacts_) {
    if (Matters(peer) && clock_ >= Deadline(peer, contact)) JudgeSilence(peer);
    if (Matters(peer) && Doubted(contact)) doubts.push_back(peer);
  }
  if (rewire_) Rewire();

  std::vector<Probe> probes;
  size_t witnesses = 0;
  for (auto& [peer, contact] : contacts_) {
    const bool is_witness = !Doubted(contact) && ++witnesses <= kWitnesses;
    news_.Skip(peer, contact.told);
    const bool has_news = contact.told < news_.size() && contact.misses == 0;
    if (contact.in_flight || (clock_ < contact.due && !has_news)) continue;
    contact.in_flight = true;
    contact.sent_before_pause = false;
    contact.sent = clock_;
    contact.due = BeatAfter(clock_);
    contact.telling = contact.told;
    probes.push_back({self_, peer, news_.Read(peer, contact.telling),
                      is_witness ? doubts : std::vector<Identity>()});
  }
  return probes;
}

absl::Duration Detector::NextPoll() const {
  if (rewire_) return absl::ZeroDuration();
  absl::Duration next = BeatAfter(clock_);
  for (const auto& [peer, contact] : contacts_) {
    next = std::min(next, Deadline(peer, contact));
    if (contact.in_flight) continue;
    next =
        std::min(next, contact.told < news_.size() && contact.misses == 0 ? clock_ : contact.due);
  }
  return std::max(next - clock_, absl::ZeroDuration());
}

std::vector<Notice> Detector::TakeNews() {
  return members_.empty() ? std::vector<Notice>() : std::exchange(fresh_, {});
}

bool Detector::Flushed() const {
  return !rewire_ && std::all_of(contacts_.begin(), contacts_.end(), [this](const auto& entry) {
    return entry.second.told == news_.size();
  });
}

bool Detector::IsGone(Identity worker) const {
  return news_.FateOf(worker) != nullptr || written_off_.contains(worker);
}

std::vector<Reading> Detector::Readings() const {
  std::vector<Reading> readings;
  readings.reserve(contacts_.size());
  for (const auto& [peer, contact] : contacts_) {
    readings.push_back({peer, Doubted(contact), contact.round_trip});
  }
  return readings;
}

// Poll is due at least once an interval, so what a gap has beyond that is a pause.
void Detector::Advance(absl::Duration now) {
  const absl::Duration gap = now - last_event_.value_or(now);
  last_event_ = now;
  clock_ += std::min(gap, options_.probe_interval * 1.25);
  if (!contacts_.empty() && gap > options_.failure_timeout - options_.probe_interval / 2) {
    long_pause_ = gap;
    for (auto& [peer, contact] : contacts_) contact.sent_before_pause = true;
  }
}

// All routine probes leave on the same beat, so that an idle worker wakes seldom.
absl::Duration Detector::BeatAfter(absl::Duration time) const {
  return absl::Floor(time, options_.probe_interval) + options_.probe_interval;
}

// The lower rank's probes show both of a pair that the other is alive. The higher rank then probes
// only often enough to find a cut in its own direction.
void Detector::Defer(Contact& contact) const {
  if (contact.misses > 0 || contact.due <= clock_) return;
  if (!contact.in_flight) contact.answered = clock_;
  const absl::Duration latest =
      contact.sent + options_.failure_timeout / 2 - options_.probe_interval;
  contact.due =
      std::max(contact.due, BeatAfter(std::min(clock_ + options_.probe_interval, latest)));
}

const Identity* Detector::Find(Rank rank) const {
  const auto found = std::lower_bound(members_.begin(), members_.end(), Identity{rank, {}});
  return found != members_.end() && found->rank == rank ? &*found : nullptr;
}

// A worker that leaves cannot count on another leaver to pass its news on, and looks past it.
bool Detector::Matters(Identity peer) const {
  const Identity* member = Find(peer.rank);
  return member != nullptr && *member == peer && peer != self_ && !IsGone(peer) &&
         !(Leaving() && leavers_.contains(peer));
}

Detector::Contact* Detector::Befriend(Identity peer) {
  if (!Matters(peer)) return nullptr;
  const Contact fresh{.answered = clock_, .heard = clock_, .vouched = clock_, .due = clock_};
  return &contacts_.try_emplace(peer, fresh).first->second;
}

void Detector::Rewire() {
  rewire_ = false;
  std::erase_if(contacts_, [this](const auto& entry) { return !Matters(entry.first); });
  const auto own = std::find(members_.begin(), members_.end(), self_);
  if (own == members_.end()) return;
  const auto present = [this](size_t position) { return Matters(members_[position]); };
  for (const size_t position : NeighboursOf(own - members_.begin(), members_.size(), present)) {
    Befriend(members_[position]);
  }
}

Detector::Contact* Detector::Landed(Identity peer) {
  const auto found = contacts_.find(peer);
  if (found == contacts_.end() || !found->second.in_flight) return nullptr;
  found->second.in_flight = false;
  return &found->second;
}

void Detector::Learn(const Notice& notice, Identity source) {
  if (!news_.Add(notice, source)) return;
  fresh_.push_back(notice);
  rewire_ = true;
}

// Both ends of a cut link would accuse each other. The lower rank goes first.
absl::Duration Detector::Deadline(Identity peer, const Contact& contact) const {
  const absl::Duration limit = options_.failure_timeout;
  return std::min(contact.vouched + limit, contact.answered + limit * (self_ < peer ? 1.5 : 1.75));
}

bool Detector::Doubted(const Contact& contact) const {
  return clock_ - contact.answered >= options_.failure_timeout / 2;
}

void Detector::JudgeSilence(Identity peer) {
  const Contact& contact = contacts_.at(peer);
  std::string seen = absl::StrCat("no answer for ", Show(clock_ - contact.answered));
  if (!contact.last_miss.empty()) absl::StrAppend(&seen, " (", contact.last_miss, ")");
  const bool is_alone = contacts_.size() > 1 &&
                        std::all_of(contacts_.begin(), contacts_.end(),
                                    [this](const auto& entry) { return Doubted(entry.second); });
  if (is_alone && options_.spread_verdicts) {
    Resign(absl::StrCat("it reaches none of its ", contacts_.size(), " neighbours: ", seen));
  } else if (clock_ - contact.vouched < options_.failure_timeout) {
    absl::StrAppend(&seen, " to rank ", ToInt(self_.rank),
                    ", though it is running: the network between the two is cut");
  }
  Accuse(peer, seen);
}

// A worker on its way out accuses no one: those who know that it is leaving owe it no news.
void Detector::Accuse(Identity peer, const std::string& seen) {
  if (IsGone(peer)) return;
  const Notice verdict{Notice::Kind::kLost, peer, 0, seen};
  if (options_.spread_verdicts && !Leaving()) {
    Learn(verdict, self_);
    return;
  }
  written_off_.insert(peer);
  rewire_ = true;
  if (!Leaving()) fresh_.push_back(verdict);
}

void Detector::Resign(const std::string& why) {
  Learn({Notice::Kind::kLost, self_, 0, why}, self_);
}

}  // namespace ringmend
